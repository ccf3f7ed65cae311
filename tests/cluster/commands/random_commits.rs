//! Previews and applies random commits, and compares each preview's exit code with the outcome in
//! the cluster. `PREVIEW_SEEDS=100..400` selects other seeds.

use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::api::{
    build_references, encode_base64, get_annotation, get_metadata, merge_json,
};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER};
use crate::support::doubles::replicator::{Generation, get_default_generation};
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::fixtures::UNMATCHED_PATTERN;
use crate::support::git::{
    Commit, build_consumer_deployment, build_namespace_manifest, with_namespace,
};
use crate::support::inventory::find_inventory;
use crate::support::namespace::{Namespace, build_named_secret, build_service_account};
use crate::support::parallel::run_on_threads;
use crate::support::wait::wait_until;
use crate::support::{
    APPROVE, IGNORE, PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING,
    REPLICATED_FROM_VERSION, REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES, ROLE_ARN,
};

const TEAM_COUNT: usize = 3;

/// The desired state from which the manifests of one Git revision are built.
#[derive(Clone, Debug, Default)]
struct Repository {
    /// The source's name, or `None` if the source is removed.
    name: Option<String>,
    uses_selector: bool,
    targeted: [bool; TEAM_COUNT],
    has_typo: bool,
    key: &'static str,
    value: &'static str,
    control_annotations: Vec<(&'static str, &'static str)>,
    /// The Secret and the key that each team's Deployment references.
    references: [Option<(String, &'static str)>; TEAM_COUNT],
    /// Whether the first team's namespace has a pull target.
    has_pull_target: bool,
    allows_pull: bool,
    /// The ServiceAccount that the second team's Deployment runs as, or `None` if it is removed.
    account: Option<AccountLinks>,
    /// Changes a document that affects no credential.
    revision: u8,
}

#[derive(Clone, Copy, Debug)]
struct AccountLinks {
    has_role: bool,
    has_pull_secret: bool,
}

struct Fixture {
    generation: Generation,
    source_namespace: Namespace,
    teams: [Namespace; TEAM_COUNT],
    /// The source's initial name, which is unique among all tests.
    name: String,
}

impl Repository {
    fn random(rng: &mut Rng, name: &str) -> Self {
        let has_pull_target = rng.u8(..4) == 0;
        let targeted = [(); TEAM_COUNT].map(|()| rng.u8(..4) > 0);
        Self {
            name: Some(name.into()),
            uses_selector: rng.u8(..4) == 0,
            targeted,
            key: "password",
            value: "fake-password",
            control_annotations: Vec::from_iter((rng.u8(..5) == 0).then_some((PROTECT, "true"))),
            references: targeted
                .map(|has_copy| (has_copy && rng.bool()).then(|| (name.into(), "password"))),
            has_pull_target,
            allows_pull: has_pull_target,
            account: Some(AccountLinks { has_role: rng.bool(), has_pull_secret: rng.bool() }),
            ..Self::default()
        }
    }

    /// A source that uses a selector is never renamed, removed or given a control annotation. The
    /// outcome would depend on which change the replicator sees first, and the replicator double
    /// leaves the deletion of an unselected copy to the cleanup controller.
    fn apply_random_change(&mut self, rng: &mut Rng, initial_name: &str) {
        let team_index = rng.usize(..TEAM_COUNT);
        match rng.i8(-4..if self.uses_selector { 9 } else { 15 }) {
            -4 => self.revision += 1,
            -3 => self.account = None,
            -2 => self.account.iter_mut().for_each(|links| links.has_role ^= true),
            -1 => self.account.iter_mut().for_each(|links| links.has_pull_secret ^= true),
            0..=2 => self.targeted[team_index] ^= true,
            3 => self.key = "pass",
            4 => self.value = rng.choice(["", "fake-rotated"]).unwrap(),
            5 => self.references[team_index] = self.name.clone().map(|name| (name, self.key)),
            6 => self.references[team_index] = None,
            7 => self.has_pull_target ^= true,
            8 => self.allows_pull ^= true,
            9 => self.has_typo = true,
            10 | 11 => self.control_annotations.push((APPROVE, "OPS-1")),
            12 => self.control_annotations.push((IGNORE, "true")),
            13 => self.name = Some(format!("new-{initial_name}")),
            _ => self.name = None,
        }
    }
}

impl Fixture {
    /// Returns Namespaces and workloads first, as a tool that sorts by dependency would apply them.
    fn build_manifests(&self, repository: &Repository) -> Vec<Value> {
        let mut manifests = Vec::new();
        let mut target_names = Vec::from_iter(repository.has_typo.then_some(UNMATCHED_PATTERN));
        for (index, team) in self.teams.iter().enumerate() {
            let label =
                if repository.targeted[index] { json!({&self.name: "yes"}) } else { json!({}) };
            manifests.push(build_namespace_manifest(
                &team.name,
                if repository.uses_selector { label } else { json!({}) },
            ));
            manifests.extend(
                repository.references[index]
                    .iter()
                    .map(|(name, key)| build_consumer_deployment(team, name, key)),
            );
            target_names.extend(repository.targeted[index].then_some(team.name.as_str()));
        }
        manifests.extend(repository.account.map(|links| {
            let account =
                with_namespace(&self.teams[1], &build_service_account(POD_SERVICE_ACCOUNT));
            let links = json!({
                "metadata": {"annotations": {ROLE_ARN: links.has_role.then_some("role")}},
                "imagePullSecrets": links.has_pull_secret.then(|| build_references(&["registry"])),
            });
            merge_json(&account, &links)
        }));
        // The preview cannot interpret the first ConfigMap, which no commit changes.
        for (name, value) in
            [("values", REPLICATE_TO.into()), ("revision", repository.revision.to_string())]
        {
            let metadata = json!({"namespace": self.source_namespace.name, "name": name});
            manifests.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"k": value}}));
        }
        if let Some(name) = &repository.name {
            let allowed =
                if repository.allows_pull { &self.teams[0] } else { &self.source_namespace };
            let mut annotations =
                json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: allowed.name});
            repository
                .control_annotations
                .iter()
                .for_each(|(key, value)| annotations[key] = json!(value));
            if repository.uses_selector {
                annotations[REPLICATE_TO_MATCHING] = json!(self.name);
            } else if !target_names.is_empty() {
                annotations[REPLICATE_TO] = json!(target_names.join(","));
            }
            let mut source =
                with_namespace(&self.source_namespace, &build_named_secret(name, annotations));
            source["data"] = json!({repository.key: encode_base64(repository.value), "username": encode_base64("fake-user")});
            manifests.push(source);
        }
        if repository.has_pull_target {
            let target = build_named_secret(
                "pulled",
                json!({REPLICATE_FROM: format!("{}/{}", self.source_namespace, self.name)}),
            );
            manifests
                .push(with_namespace(&self.teams[0], &merge_json(&target, &json!({"data": null}))));
        }
        manifests
    }

    fn find_secret(namespace: &Namespace, name: &str) -> Option<Value> {
        namespace.api.find(&namespace.path(&format!("secrets/{name}")))
    }

    /// Returns whether the second team's ServiceAccount exists, has a role, and has a pull secret.
    fn read_account(&self) -> [bool; 3] {
        let team = &self.teams[1];
        let account =
            team.api.find(&team.service_account_path(POD_SERVICE_ACCOUNT)).unwrap_or_default();
        let has_role = get_annotation(&account, ROLE_ARN).is_some();
        [account.is_object(), has_role, account["imagePullSecrets"].is_array()]
    }

    fn is_held(team: &Namespace) -> bool {
        !team.list_events_with_reason("CopyHeld").is_empty()
    }

    fn is_targeted(
        repository: &Repository,
        source: &Value,
        team: &Namespace,
        is_selected: bool,
    ) -> bool {
        let is_named =
            get_annotation(source, REPLICATE_TO).is_some_and(|list| list.contains(&team.name));
        is_named || (repository.uses_selector && is_selected)
    }

    /// Returns true if each targeted copy has the source's version or is blocked, and each dropped
    /// copy is deleted, is held or has an ignored source.
    fn has_converged(&self, repository: &Repository, name: &str) -> bool {
        let source = Self::find_secret(&self.source_namespace, name).unwrap_or_default();
        self.teams.iter().zip(repository.targeted).all(|(team, is_selected)| {
            let copy = Self::find_secret(team, name).unwrap_or_default();
            let version = get_annotation(&copy, REPLICATED_FROM_VERSION);
            if Self::is_targeted(repository, &source, team, is_selected) {
                let is_foreign = !copy.is_null() && version.is_none();
                let is_blocked = is_foreign && self.generation == Generation::Current;
                return is_blocked || version == Some(get_metadata(&source, "resourceVersion"));
            }
            version.is_none() || get_annotation(&source, IGNORE).is_some() || Self::is_held(team)
        })
    }

    fn is_pull_stalled(&self) -> bool {
        let source = Self::find_secret(&self.source_namespace, &self.name).unwrap_or_default();
        Self::find_secret(&self.teams[0], "pulled").is_some()
            && get_annotation(&source, REPLICATION_ALLOWED_NAMESPACES) != Some(&self.teams[0].name)
    }

    /// Lists the breaking changes that the commit from `base` to `new` caused. `before` has each
    /// team's Secret with the source's initial name, as read before the commit.
    fn list_breaking_changes(
        &self,
        base: &Repository,
        new: &Repository,
        before: &[Value],
    ) -> Vec<&'static str> {
        let source = Self::find_secret(&self.source_namespace, &self.name).unwrap_or_default();
        let is_approved = get_annotation(&source, APPROVE).is_some();
        let mut breaking_changes = Vec::new();
        for (index, (team, before)) in self.teams.iter().zip(before).enumerate() {
            let reference = &new.references[index];
            let after = Self::find_secret(team, &self.name).unwrap_or_default();
            let has_value = |object: &Value, key| {
                object["data"][key].as_str().is_some_and(|value| !value.is_empty())
            };
            let is_copy = |object| get_annotation(object, REPLICATED_FROM_VERSION).is_some();
            let is_lost = reference.as_ref().is_some_and(|(name, key)| {
                *name == self.name
                    && is_copy(before)
                    && (after.is_null() || (has_value(before, *key) && !has_value(&after, *key)))
            });
            breaking_changes.extend((is_lost && !is_approved).then_some("lost copy or key"));
            breaking_changes.extend(Self::is_held(team).then_some("held copy"));
            breaking_changes.extend(
                (!before.is_null() && !is_copy(before) && is_copy(&after))
                    .then_some("overwritten object"),
            );
            let is_targeted = Self::is_targeted(new, &source, team, new.targeted[index]);
            breaking_changes.extend(
                (is_targeted && !after.is_null() && !is_copy(&after)).then_some("blocked copy"),
            );
        }
        let is_revoked = base.has_pull_target && is_approved;
        breaking_changes
            .extend((self.is_pull_stalled() && !is_revoked).then_some("stalled pull target"));
        breaking_changes
    }
}

/// Asserts that the preview predicts the outcome of the commit generated from `seed`. Returns
/// whether the commit is breaking.
fn check_seed(seed: u64) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let (cluster, generation) = match seed % 2 {
        0 => (&*CURRENT_CLUSTER, get_default_generation()),
        _ => (&*LEGACY_CLUSTER, Generation::Legacy),
    };
    let platform = Namespace::new_enforced(cluster, "platform");
    let teams = [(); TEAM_COUNT].map(|()| Namespace::new(cluster, "team"));
    let name = format!("login-of-{platform}");
    let fixture = Fixture { generation, name, source_namespace: platform, teams };
    let base = Repository::random(rng, &fixture.name);
    let mut new = base.clone();
    (0..rng.u8(1..=4)).for_each(|_| new.apply_random_change(rng, &fixture.name));
    let [old_files, new_files] =
        [&base, &new].map(|repository| fixture.build_manifests(repository));
    let [old_files, new_files] = [&old_files, &new_files].map(Vec::from_iter);

    for (team, _) in fixture
        .teams
        .iter()
        .zip(base.targeted)
        .filter(|(_, is_targeted)| !is_targeted && rng.bool())
    {
        team.create("secrets", &build_named_secret(&fixture.name, json!({})));
    }
    Commit::new(&[], &old_files).apply(cluster);
    wait_until("the base revision to converge", || fixture.has_converged(&base, &fixture.name));
    let before = fixture
        .teams
        .each_ref()
        .map(|team| Fixture::find_secret(team, &fixture.name).unwrap_or_default());
    for copy in before.iter().filter(|copy| get_annotation(copy, REPLICATED_FROM_VERSION).is_some())
    {
        wait_until("the copy to enter the inventory", || {
            find_inventory(&cluster.api, get_metadata(copy, "uid")).is_some()
        });
    }

    let account_before = fixture.read_account();

    let commit = Commit::new(&old_files, &new_files);
    let (exit_code, text) = commit.preview(cluster);
    let errors = commit.apply(cluster);
    let context = format!("seed {seed}: {base:?}\nto {new:?}\n{text}{errors}");
    for name in [&base.name, &new.name].into_iter().flatten() {
        wait_until(&context, || fixture.has_converged(&new, name));
    }
    let mut breaking_changes = fixture.list_breaking_changes(&base, &new, &before);
    breaking_changes.extend(errors.contains("is protected").then_some("denied write"));
    let mut account_fields = account_before.into_iter().zip(fixture.read_account());
    let has_lost_link = account_fields.any(|(before, after)| before && !after);
    breaking_changes.extend(
        (has_lost_link && new.references[1].is_some()).then_some("lost ServiceAccount link"),
    );
    assert_eq!(
        exit_code,
        i32::from(!breaking_changes.is_empty()),
        "{breaking_changes:?} after {context}"
    );
    exit_code == 1
}

#[test]
fn preview_fails_exactly_when_commit_is_breaking() {
    let seeds = std::env::var("PREVIEW_SEEDS").unwrap_or("0..8".into());
    let (first, end) = seeds.split_once("..").expect("PREVIEW_SEEDS is FIRST..END");
    let seeds = Vec::from_iter(first.parse::<u64>().unwrap()..end.parse().unwrap());
    let breaking_count = AtomicUsize::new(0);
    run_on_threads(4, seeds.len(), |index| {
        breaking_count.fetch_add(check_seed(seeds[index]).into(), Ordering::Relaxed);
    });
    let breaking_count = breaking_count.into_inner();
    println!("{breaking_count} of {} commits were breaking", seeds.len());
    assert!(seeds.len() < 20 || (breaking_count > 3 && breaking_count + 3 < seeds.len()));
}
