use serde_json::json;

use super::*;
use crate::replication::testing::build_targets;
use crate::testing::{NOW, with_metadata};

/// The exact output of each release. Add samples for later releases; never change these.
const SAMPLE_0_1: &str = concat!(
    r#"{"format":1,"uid":"a-9","sets":[{"replicateTo":"b,c","replicateToMatching":"tier=web","#,
    r#""versions":[{"resourceVersion":"7","replacedAt":"2027-01-15T08:00:00Z"}]}]}"#
);
const SAMPLE_0_2: &str = concat!(
    r#"{"format":1,"uid":"a-9","sets":[{"replicateTo":"b","abridged":true,"versions":["#,
    r#"{"resourceVersion":"5","replacedAt":"2027-01-15T08:00:00Z"},"#,
    r#"{"resourceVersion":"6","replacedAt":"2027-01-15T08:00:00Z"}],"edit":{"doubt":"why","copies":2}},"#,
    r#"{"replicateTo":"c","versions":[{"resourceVersion":"7","replacedAt":"2027-01-15T08:00:00Z"}],"#,
    r#""edit":{"doubt":"why","copies":2,"approvedAt":"2027-01-15T08:00:00Z"}},"#,
    r#"{"replicateTo":"d","versions":[{"resourceVersion":"8","replacedAt":"2027-01-15T08:00:00Z"}],"#,
    r#""edit":{"copies":3}}]}"#
);
const SAMPLE_0_3: &str = concat!(
    r#"{"format":1,"uid":"a-9","sets":[{"replicateTo":"b,c","#,
    r#""versions":[{"resourceVersion":"7","replacedAt":"2027-01-15T08:00:00Z"}],"#,
    r#""edit":{"to":"0a14a92870b7","doubt":"why","copies":2,"hold":"whileInUse"}}],"#,
    r#""approvals":{"through":5,"changes":["4dd65da5-3"],"used":["0ebc8fcd57"]}}"#
);
const SAMPLE_0_4: &str = concat!(
    r#"{"format":1,"uid":"a-9","sets":[{"replicateTo":"b,c","#,
    r#""versions":[{"resourceVersion":"7","replacedAt":"2027-01-15T08:00:00Z"}],"#,
    r#""edit":{"to":"0a14a92870b7"}}],"#,
    r#""approvals":{"through":5,"value":"OPS-1","changes":["4dd65da5-3"],"used":["0ebc8fcd57"]}}"#
);

fn parse_history(text: &str) -> StoredHistory {
    let object = json!({"metadata": {"uid": "a-9", "annotations": {PRIOR_TARGETS: text}}});
    with_metadata(&object, StoredHistory::from_metadata)
}

/// Returns each edit's ID, hold policy, stored copy count and whether it is approved.
fn list_removals(text: &str) -> Vec<(String, Option<HoldPolicy>, usize, bool)> {
    let stored = parse_history(text);
    let target_history = stored.current().unwrap();
    assert_eq!(parse_history(&target_history.to_json()), stored);
    let removals = target_history
        .edits
        .iter()
        .map(|edit| (target_history.build_removal(edit), edit.stored_copy_count()));
    removals
        .map(|(removal, copy_count)| {
            (removal.id, removal.hold_policy, copy_count, removal.approved)
        })
        .collect()
}

fn collect_items(target_history: &TargetHistory) -> BTreeSet<&str> {
    target_history.edits.iter().flat_map(|edit| edit.targets.items()).collect()
}

#[test]
fn current_format_round_trips() {
    let mut target_history = TargetHistory::new("a-9");
    target_history.record_edit(&build_targets("b,c"), &build_targets("typo"), "7", None, NOW);
    target_history.approvals.record_write("", "OPS-1,4dd65da5-3", 5, None);
    assert_eq!(target_history.to_json(), SAMPLE_0_4);
    assert_eq!(parse_history(SAMPLE_0_4).current(), Some(&target_history));
}

#[test]
fn preserves_holds_and_approvals_of_earlier_releases() {
    let in_use = Some(HoldPolicy::HoldInUse);
    assert_eq!(list_removals(SAMPLE_0_1), [("a-9-7".into(), None, 0, false)]);
    let expected = [
        ("a-9-6".into(), in_use, 2, false),
        ("a-9-7".into(), in_use, 2, true),
        ("a-9-8".into(), None, 3, false),
    ];
    assert_eq!(list_removals(SAMPLE_0_2), expected);
    assert_eq!(list_removals(SAMPLE_0_3), [("a-9-7".into(), in_use, 2, false)]);
    assert!(list_removals(&SAMPLE_0_3.replace(r#""through":5"#, r#""through":7"#))[0].3);
    for text in [SAMPLE_0_2, SAMPLE_0_3] {
        assert_eq!(parse_history(text).current().unwrap().to_json(), text);
    }
}

#[test]
fn ignores_foreign_or_invalid_history() {
    let foreign = SAMPLE_0_1.replace("a-9", "a-8");
    for text in [&foreign, "", "b,c", "[]", r#"{"format":1}"#, r#"{"format":0}"#] {
        assert_eq!(parse_history(text), StoredHistory::None, "{text}");
    }
    assert_eq!(parse_history(r#"{"format":2,"anything":[]}"#), StoredHistory::Newer);
}

#[test]
fn new_edit_expires_edits_older_than_seven_days() {
    let mut target_history = TargetHistory::new("u");
    let hour = SignedDuration::from_hours(1);
    for (list, time) in [("old", NOW), ("recent", NOW + hour), ("new", NOW + MAX_AGE + hour)] {
        target_history.record_edit(&build_targets(list), &build_targets("x"), "1", None, time);
    }
    assert_eq!(collect_items(&target_history), ["new", "recent"].into());
}

#[test]
fn truncation_removes_only_oldest_edits() {
    let mut target_history = TargetHistory::new("u");
    for version in 0..300 {
        let list = format!("a, b,team-{version}");
        target_history.record_edit(
            &build_targets(&list),
            &build_targets("a,b"),
            &version.to_string(),
            None,
            NOW,
        );
    }
    let target_history = target_history.truncate(usize::MAX, &build_targets("a,b")).unwrap();
    assert!((16_000..16 * 1024).contains(&target_history.to_json().len()));
    assert_eq!(
        target_history.list_earlier_targets(&build_targets("a,b"))[0].targets,
        build_targets("a, b,team-299")
    );
    assert!(!collect_items(&target_history).contains("team-0"));
}

#[test]
fn oversized_list_keeps_only_removed_items() {
    let names: Vec<_> = (0..2000).map(|n| format!("customer-{n}")).collect();
    let before = build_targets(&names.join(","));
    let after = build_targets(&names[2..].join(","));
    let mut target_history = TargetHistory::new("u");
    target_history.record_edit(&before, &after, "1", None, NOW);
    let [edit] = &target_history.truncate(usize::MAX, &after).unwrap().edits[..] else {
        panic!("expected one edit")
    };
    assert!(edit.is_truncated && edit.resulted_in(&after) && !edit.resulted_in(&before));
    assert_eq!(edit.targets, build_targets("customer-0,customer-1"));
}

#[test]
fn history_fits_max_bytes_or_is_omitted() {
    for max_bytes in 0..400 {
        let mut target_history = TargetHistory::new("u");
        target_history.record_edit(
            &build_targets(r#"a, b\d ,"c",d"#),
            &build_targets("e"),
            "1",
            None,
            NOW,
        );
        target_history.record_edit(&build_targets("e,f,g"), &build_targets(""), "2", None, NOW);
        match target_history.truncate(max_bytes, &build_targets("")) {
            Some(target_history) => assert!(target_history.to_json().len() <= max_bytes),
            None => assert!(max_bytes < 170),
        }
    }
}
