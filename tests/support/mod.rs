//! The test harness: real control planes on loopback, for the tests, the demo and the benchmarks.

pub mod api;
pub mod cache;
pub mod cluster;
pub mod control_plane;
pub mod doubles;
pub mod fixtures;
pub mod git;
pub mod inventory;
pub mod log_reader;
pub mod manual;
pub mod namespace;
pub mod node;
pub mod parallel;
pub mod pki;
pub mod process;
pub mod programs;
pub mod release;
pub mod scenarios;
pub mod service_accounts;
pub mod steward;
pub mod wait;

// These keys duplicate the product's constants, so that renaming a key in the product fails a test.
pub const MODE: &str = "secret-steward.io/mode";
pub const REPAIR: &str = "secret-steward.io/repair";
pub const IGNORE: &str = "secret-steward.io/ignore";
pub const PROTECT: &str = "secret-steward.io/protect";
pub const PRIOR_TARGETS: &str = "secret-steward.io/prior-targets";
pub const APPROVE: &str = "secret-steward.io/approve";
pub const RESYNC: &str = "secret-steward.io/resync";
pub const RESYNC_COUNT: &str = "secret-steward.io/resync-count";
pub const REPLICATE_TO: &str = "replicator.v1.mittwald.de/replicate-to";
pub const REPLICATE_TO_MATCHING: &str = "replicator.v1.mittwald.de/replicate-to-matching";
pub const REPLICATE_FROM: &str = "replicator.v1.mittwald.de/replicate-from";
pub const REPLICATION_ALLOWED: &str = "replicator.v1.mittwald.de/replication-allowed";
pub const REPLICATION_ALLOWED_NAMESPACES: &str =
    "replicator.v1.mittwald.de/replication-allowed-namespaces";
pub const REPLICATED_AT: &str = "replicator.v1.mittwald.de/replicated-at";
pub const REPLICATED_FROM_VERSION: &str = "replicator.v1.mittwald.de/replicated-from-version";
pub const REPLICATED_KEYS: &str = "replicator.v1.mittwald.de/replicated-keys";
pub const REPLICATED_FROM_SOURCE: &str = "replicator.v1.mittwald.de/replicated-from-source";
pub const ALLOW_PUSH_FROM: &str = "replicator.v1.mittwald.de/allow-push-from";
pub const KEEP_OWNER_REFERENCES: &str = "replicator.v1.mittwald.de/keep-owner-references";
pub const ROLE_ARN: &str = "eks.amazonaws.com/role-arn";

pub fn get_repo_path(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
