//! Which target removals a source's `approve` annotation has approved. Stored in the target
//! history.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::target_removal::TargetRemoval;
use crate::k8s::digest::compute_digest;
use crate::k8s::names::APPROVE;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::{sanitize_line, shell_quote};

/// The maximum length of each list in [`Approvals`]. A rollback goes back far fewer releases.
const MAX_ENTRIES: usize = 100;
/// An ID is eight hex digits of a UID, a hyphen and a `resourceVersion`.
const MAX_ID_LENGTH: usize = 29;
/// An approval's value is truncated to this length for the Event and the log.
const MAX_VALUE_LENGTH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Approvals {
    /// Every removal at or before this `resourceVersion` of the source is approved.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "through")]
    through_version: Option<u64>,
    /// The annotation value that set `through_version`. Releases up to 0.3 did not store it.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    /// [`TargetRemoval::approved_targets_digest`] for the removals within `through_version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "throughTargets")]
    through_targets_digest: Option<String>,
    /// The IDs of the removals that were approved individually, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "changes")]
    removal_ids: Vec<String>,
    /// [`TargetRemoval::approved_targets_digest`] for those of `removal_ids` that have one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(rename = "changeTargets")]
    targets_digests_by_id: BTreeMap<String, String>,
    /// The digest of each value that the annotation has had and that is not an ID, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "used")]
    used_digests: Vec<String>,
}

impl Approvals {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn has_used(&self, value: &str) -> bool {
        self.used_digests.contains(&compute_digest(value, 5))
    }

    /// Marks `removal` as approved if its ID is listed or its version is within `through_version`.
    pub fn apply_to(&self, removal: &mut TargetRemoval) {
        let (value, targets_digest) = if self.removal_ids.contains(&removal.id) {
            (Some(&removal.id), self.targets_digests_by_id.get(&removal.id))
        } else if self.through_version >= Some(removal.version) {
            (self.value.as_ref(), self.through_targets_digest.as_ref())
        } else {
            return;
        };
        // The first approval is reported, unless a later one covers other targets.
        if !removal.approved || removal.approved_targets_digest.as_ref() != targets_digest {
            removal.approved = true;
            // A tenant can write any value here while the webhook is bypassed, so both are
            // sanitized.
            let sanitize = |text: &String| sanitize_line(text, MAX_VALUE_LENGTH);
            removal.approval = value.map(sanitize);
            removal.approved_targets_digest = targets_digest.map(sanitize);
        }
    }

    /// Records a write that replaces `version` of the source and changes the annotation from
    /// `stored` to `sent`. A new value that is not an ID approves every removal up to `version`.
    /// The values in `stored` count as used, even if the webhook never saw them being written.
    ///
    /// If the write also edits the targets, `replaced_targets_digest` identifies the targets before
    /// the write.
    pub fn record_write(
        &mut self,
        stored: &str,
        sent: &str,
        version: u64,
        replaced_targets_digest: Option<&str>,
    ) {
        let stored: Vec<_> = split_values(stored).collect();
        for value in stored.iter().filter(|value| parse_removal_id(value).is_none()) {
            push_unique(&mut self.used_digests, compute_digest(value, 5));
        }
        for value in split_values(sent).filter(|value| !stored.contains(value)) {
            if let Some(id) = parse_removal_id(value) {
                push_unique(&mut self.removal_ids, id.into());
                self.set_targets_digest(id.into(), replaced_targets_digest);
            } else if push_unique(&mut self.used_digests, compute_digest(value, 5)) {
                self.through_version = Some(version);
                self.value = Some(sanitize_line(value, MAX_VALUE_LENGTH));
                self.through_targets_digest = replaced_targets_digest.map(String::from);
                // The new value also covers the removals that an ID approved earlier.
                for id in std::mem::take(&mut self.targets_digests_by_id).into_keys() {
                    self.set_targets_digest(id, replaced_targets_digest);
                }
            }
        }
        self.targets_digests_by_id.retain(|id, _| self.removal_ids.contains(id));
    }

    fn set_targets_digest(&mut self, id: String, digest: Option<&str>) {
        match digest {
            Some(digest) => self.targets_digests_by_id.insert(id, digest.into()),
            None => self.targets_digests_by_id.remove(&id),
        };
    }
}

/// Returns the annotation value that approves only `removal`.
///
/// A value in `existing` was written while the webhook was bypassed, or together with an unmatched
/// target, and writing it again would not change the object. The ID then gets a numeric suffix, as
/// in `4dd65da5-215.2`.
pub fn build_approval_id(removal: &TargetRemoval, existing: &[String]) -> String {
    let mut value = removal.id.clone();
    let mut suffix = 1;
    while existing.contains(&value) {
        suffix += 1;
        value = format!("{}.{suffix}", removal.id);
    }
    value
}

pub fn format_approve_command(source: ObjectName, approval_id: &str) -> String {
    format!(
        "{} {APPROVE}={} --overwrite",
        source.format_kubectl_command("annotate"),
        shell_quote(approval_id)
    )
}

/// Messages put this advice before the kubectl command, because Flux reverts what kubectl adds.
pub fn format_git_approval_hint(approval_id: &str) -> String {
    format!("To approve, annotate the source in Git with {APPROVE}: {approval_id:?}")
}

/// Returns the comma-separated values of an `approve` annotation.
pub fn split_values(annotation: &str) -> impl Iterator<Item = &str> {
    annotation.split(',').map(str::trim).filter(|value| !value.is_empty()).take(MAX_ENTRIES)
}

/// Returns the values of an `approve` annotation that are removal IDs, with their suffixes.
pub fn list_approval_ids(annotation: &str) -> Vec<String> {
    let ids = split_values(annotation).filter(|value| parse_removal_id(value).is_some());
    ids.map(String::from).collect()
}

/// Returns the removal ID in `value`, if `value` has a form such as `4dd65da5-215` or
/// `4dd65da5-215.2`. The form alone decides, because an ID from another cluster must approve
/// nothing. A date with a counter, such as `20270115-2`, is not an ID.
pub fn parse_removal_id(value: &str) -> Option<&str> {
    let (id, suffix) = value.split_once('.').unwrap_or((value, "1"));
    let (uid, version) = id.split_once('-')?;
    let is_date = uid.starts_with("20") && uid.parse::<jiff::civil::Date>().is_ok();
    let has_id_format = uid.len() == 8
        && uid.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        && version.parse::<u64>().is_ok()
        && suffix.parse::<u8>().is_ok()
        && id.len() <= MAX_ID_LENGTH;
    (has_id_format && !is_date).then_some(id)
}

/// Appends `value` and evicts the oldest entries over `MAX_ENTRIES`. Returns false for a duplicate.
fn push_unique(list: &mut Vec<String>, value: String) -> bool {
    if list.contains(&value) {
        return false;
    }
    list.push(value);
    list.drain(..list.len().saturating_sub(MAX_ENTRIES));
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::state::target_removal::RemovalCause;

    /// Returns which of the removals at versions 1 to 4 are approved after writes that replace
    /// those versions. `values[0]` is the annotation that the source was created with.
    fn list_approved_versions(values: &[&str]) -> Vec<u64> {
        let mut approvals = Approvals::default();
        for (version, write) in (1..).zip(values.windows(2)) {
            approvals.record_write(write[0], write[1], version, None);
        }
        let is_approved = |version: &u64| {
            let mut removal = TargetRemoval::new(RemovalCause::Edit, "4dd65da5-f07a", *version);
            approvals.apply_to(&mut removal);
            removal.approved
        };
        (1..=4).filter(is_approved).collect()
    }

    #[test]
    fn new_value_approves_earlier_and_simultaneous_removals() {
        assert_eq!(list_approved_versions(&["", "", "OPS-1"]), [1, 2]);
        assert_eq!(list_approved_versions(&["OPS-1", "OPS-1, OPS-2"]), [1]);
        for value in ["true", "2027-01-15", "20270115-2", "4dd65da5", "deadbeef-x", "4dd65da-1"] {
            assert_eq!(list_approved_versions(&["", "", value, value]), [1, 2], "{value}");
        }
    }

    #[test]
    fn used_or_preexisting_value_approves_nothing() {
        assert_eq!(list_approved_versions(&["", "OPS-1", "OPS-2", "OPS-1"]), [1, 2]);
        assert_eq!(list_approved_versions(&["", "OPS-1", "", "OPS-1"]), [1]);
        assert_eq!(list_approved_versions(&["OPS-1", "OPS-1", "", "OPS-1"]), [0; 0]);
    }

    #[test]
    fn removal_id_approves_only_its_removal() {
        assert_eq!(list_approved_versions(&["", "", "", "4dd65da5-2"]), [2]);
        assert_eq!(list_approved_versions(&["4dd65da5-1", "4dd65da5-1", "4dd65da5-1.2"]), [1]);
        assert_eq!(list_approved_versions(&["", "", "4dd65da5-1, 4dd65da5-2", ""]), [1, 2]);
        assert_eq!(list_approved_versions(&["", "", "0a1b2c3d-2", "12345678-2"]), [0; 0]);
    }

    #[test]
    fn evicts_oldest_used_values() {
        let mut approvals = Approvals::default();
        for version in 0..150 {
            approvals.record_write("", &format!("OPS-{version}"), version, None);
        }
        approvals.record_write("", "OPS-50", 150, None);
        assert_eq!(
            (approvals.through_version, approvals.used_digests.len()),
            (Some(149), MAX_ENTRIES)
        );
    }
}
