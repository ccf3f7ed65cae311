//! Integration tests against real control planes. They are one binary so that the tests can share
//! the control planes.

#[path = "../golden/compare.rs"]
mod compare;
#[path = "../support/mod.rs"]
mod support;

mod audit {
    mod consumers;
    mod edge_cases;
    mod findings;
    mod prune;
    mod read_failures;
    mod undelivered;
}
mod canary;
mod service_accounts {
    mod clients;
    mod cloud_identity;
    mod openshift;
    mod secret_lists;
}
mod cleanup {
    mod approvals;
    mod approved_edits;
    mod conditions;
    mod custom_resources;
    mod downtime;
    mod holds;
    mod inventory;
    mod kinds;
    mod narrowing;
    mod races;
    mod recreated_copies;
    mod reports;
    mod restores;
    mod resync;
    mod retention;
    mod stalls;
}
mod commands {
    mod cli_conventions;
    mod explain;
    mod explain_generations;
    mod kops;
    mod kubeconfigs;
    mod manifest_changes;
    mod manifests;
    mod pull_targets;
    mod random_commits;
    mod replicator_manifests;
    mod replicator_version;
    mod status;
    mod verify;
    mod verify_content;
    mod verify_restarts;
}
mod confinement;
mod enrolment;
mod golden {
    mod chart;
    mod json;
    mod metrics;
}
mod guards {
    mod control_annotations;
    mod credentials;
    mod destructive_changes;
    mod replication_warnings;
}
mod manual;
mod monitoring;
mod node {
    mod pods;
    mod release;
    mod tools;
}
mod release {
    mod chart;
    mod image;
    mod neighbours;
    mod versions;
}
mod replication {
    mod contract;
    mod discovery;
    mod generations;
    mod replicator;
    mod target_history;
}
mod stale_pods {
    mod eviction;
    mod scans;
}
/// Load and outage tests. `make test-stress` runs them, and `make test` skips them.
mod stress {
    mod availability;
    mod bursts;
    mod faults;
    mod limits;
    mod load;
    mod recovery;
    mod resyncs;
}
mod telemetry;
mod tls {
    mod directory;
    mod self_managed;
}
mod webhook {
    mod events;
    mod registration;
}
