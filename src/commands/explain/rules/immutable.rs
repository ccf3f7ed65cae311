//! Previews the updates that the API server rejects: those of a Secret's type, and of an immutable
//! object's data.

use super::effects::PreviewEffects;
use crate::commands::manifests::rules::manifest::Manifest;
use crate::k8s::digest::KeyFingerprints;
use crate::k8s::object_key::ObjectKey;

/// Returns true if the API server would reject the update of `key` to `manifest`. `keys` are the
/// object's data keys after that update.
pub fn report_immutable_update(
    effects: &mut PreviewEffects,
    key: &ObjectKey,
    manifest: &Manifest,
    base: Option<&Manifest>,
    keys: &KeyFingerprints,
) -> bool {
    let details = effects.before.get_details(key);
    let Some(stored) = details.and_then(|details| details.content.as_ref()) else { return false };
    // A type that only the base has reverts to the default.
    let removed_type = base.and_then(|base| base.secret_type.as_ref()).map(|_| "Opaque");
    let new_type = manifest.secret_type.as_deref().or(removed_type);
    let is_made_mutable = base.is_some_and(|base| base.is_immutable) && !manifest.is_immutable;
    let cause = match stored.secret_type.as_deref().zip(new_type) {
        Some((old, new)) if old != new => format!("its type cannot change from {old} to {new}"),
        _ if !stored.is_immutable => return false,
        _ if *keys != stored.fingerprints => "it is immutable, and its data would change".into(),
        _ if is_made_mutable => "it is immutable, and that field cannot change".into(),
        _ => {
            let digest = &manifest.unknown_values_digest;
            if digest.is_some() && base.is_some_and(|base| base.unknown_values_digest != *digest) {
                effects.preview_mut(key).unknown.push(format!(
                    "whether the data of the immutable {} changes: its values are encrypted or external",
                    key.display_name()
                ));
            }
            return false;
        }
    };
    let harm = format!(
        "the API server would reject the update of {}: {cause}. Use a new name, or delete the \
         object first",
        key.display_name()
    );
    effects.add_breaking_change(key, harm);
    true
}
