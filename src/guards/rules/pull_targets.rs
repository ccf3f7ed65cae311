//! Rules for the replicator's emptying of pull targets.
//!
//! When a source is deleted, the replicator removes `data` from every object that has pulled from it
//! since the replicator started, even if the object's `replicate-from` has changed since. The
//! version annotation stays, so the replicator does not populate the object again until its current
//! source changes.

use std::collections::BTreeSet;

use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::{APP, REPLICATED_FROM_VERSION, REPLICATED_KEYS};
use crate::k8s::object::Object;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{format_count, format_quoted_list};
use crate::replication::objects::pull::AllowList;

const MAX_NAME_LIST_LENGTH: usize = 70;

/// Whether an update removes `data` and leaves the replicator's annotations. The replicator's other
/// writes all change one of those annotations.
pub fn is_emptying_patch(old: &Object, new: &Object) -> bool {
    let is_unchanged =
        |key: &&str| old.metadata.annotations.get(key) == new.metadata.annotations.get(key);
    old.has_data()
        && !new.has_data()
        && [REPLICATED_FROM_VERSION, REPLICATED_KEYS].iter().all(is_unchanged)
}

pub fn format_emptying_denial(target: &ObjectKey, mode: AdmissionMode) -> String {
    let verb = match mode {
        AdmissionMode::Enforce => "denies",
        AdmissionMode::Observe => "in enforce mode would deny",
    };
    format!(
        "{APP} {verb} the replicator's request to empty {}: the deleted source is not the one that \
         its replicate-from names now. No action is required",
        target.display_name()
    )
}

/// Warns that deleting a source empties the pull targets `in_use`. These belong to other tenants, so
/// the warning names only the namespaces that `allow_list` lists literally.
pub fn format_emptied_targets_warning(
    in_use: &[ObjectKey],
    allow_list: &AllowList,
) -> Option<String> {
    let items: BTreeSet<_> = allow_list.items().collect();
    let namespaces: BTreeSet<_> = in_use.iter().map(|target| target.namespace.as_str()).collect();
    let named = &namespaces & &items;
    let location = match named.len() {
        0 => String::new(),
        count => format!(
            ", {}in {}",
            if count < namespaces.len() { "among others " } else { "" },
            format_quoted_list(named, MAX_NAME_LIST_LENGTH)
        ),
    };
    (!in_use.is_empty()).then(|| {
        format!(
            "the replicator will immediately empty {} in use{location}. To restore the content, \
             create the source again",
            format_count(in_use.len(), "pull target")
        )
    })
}

/// Warns that deleting a source empties `count` objects that no longer pull from it.
pub fn format_former_targets_warning(count: usize) -> Option<String> {
    (count > 0).then(|| {
        format!(
            "the replicator will empty {} that pulled from this object earlier, unless it has \
             restarted since. To prevent that, restart the replicator before this delete",
            format_count(count, "object")
        )
    })
}
