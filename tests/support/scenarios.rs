//! End-to-end scenarios of the main features, for tests that must show that those still work.

use serde_json::{Value, json};

use super::api::{get_metadata, merge_json};
use super::control_plane::ControlPlane;
use super::namespace::{Namespace, build_login_secret, build_service_account};
use super::service_accounts::{WriteMethod, assert_secret_lists, build_secret_lists};
use super::{REPLICATE_TO, REPLICATE_TO_MATCHING};

/// Asserts that a ServiceAccount keeps its Secret references across replaces, and that a dropped
/// copy is deleted.
pub fn assert_main_features_work(control_plane: &ControlPlane, generates_tokens: bool) {
    let namespace = Namespace::new_enforced(control_plane, "team");
    namespace.create(
        "serviceaccounts",
        &merge_json(&build_service_account("app"), &build_secret_lists(&[], &["registry"])),
    );
    let token = generates_tokens.then(|| namespace.wait_for_token("app"));
    for _ in 0..10 {
        WriteMethod::Replace.write(control_plane, &namespace, json!({}));
    }
    WriteMethod::MergePatch.write(control_plane, &namespace, json!({"secrets": null}));
    assert_secret_lists(&namespace, token.as_deref().as_slice(), &["registry"]);
    assert_eq!(namespace.list_tokens("app"), token.as_slice());
    assert_narrowing_deletes_copies(
        control_plane,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: "@c"}),
        "c",
    );
}

/// Changes a source's annotations from `before` to `after`, once by patch and once by replace, and
/// asserts that copies remain only in the namespaces whose letters are in `expected_letters`.
///
/// In annotations, `@` expands to the prefix that the namespaces `@b`, `@c` and `@d` share. Each
/// namespace has the label `@tier` with its letter as the value.
pub fn assert_narrowing_deletes_copies(
    control_plane: &ControlPlane,
    before: Value,
    after: Value,
    expected_letters: &str,
) {
    for is_replace in [false, true] {
        let platform = Namespace::new_enforced(control_plane, "platform");
        let prefix = format!("to{}-", platform.name.trim_start_matches("platform"));
        let expand = |template: &Value| {
            serde_json::from_str::<Value>(&template.to_string().replace('@', &prefix)).unwrap()
        };
        let targets = ['b', 'c', 'd'].map(|letter| {
            (
                letter,
                Namespace::with_name(
                    control_plane,
                    &format!("{prefix}{letter}"),
                    expand(&json!({"@tier": letter})),
                ),
            )
        });
        let select_targets = |letters: &str| {
            let selected = targets.iter().filter(|(letter, _)| letters.contains(*letter));
            selected.map(|(_, namespace)| namespace).collect::<Vec<_>>()
        };
        platform.create_source(expand(&before), &select_targets("bc"));
        let list_uids = || {
            select_targets(expected_letters)
                .iter()
                .filter_map(|target| Some(get_metadata(&target.find_secret()?, "uid").to_string()))
                .collect::<Vec<_>>()
        };
        let retained_uids = list_uids();

        if is_replace {
            control_plane
                .api
                .put(&platform.secret_path(), &build_login_secret(expand(&after)))
                .assert_ok();
        } else {
            let mut patch = json!({REPLICATE_TO: null, REPLICATE_TO_MATCHING: null});
            patch.as_object_mut().unwrap().extend(expand(&after).as_object().cloned().unwrap());
            platform.annotate_secret(patch);
        }
        platform.wait_for_event(if expected_letters.contains('c') {
            "Deleted 1 copy"
        } else {
            "Deleted 2 copies"
        });
        platform.wait_for_copies(&select_targets(expected_letters));
        let actual_letters: String = targets
            .iter()
            .filter(|(_, target)| target.find_secret().is_some())
            .map(|(letter, _)| *letter)
            .collect();
        assert_eq!(actual_letters, expected_letters);
        assert!(
            retained_uids.iter().all(|uid| list_uids().contains(uid)),
            "a targeted copy was deleted and recreated"
        );
        assert_eq!(platform.list_cleanup_events().len(), 1);
    }
}
