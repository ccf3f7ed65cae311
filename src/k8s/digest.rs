//! Truncated SHA-256 digests. Digests are stored in the cluster, so the algorithm must not change.

use std::collections::BTreeMap;

use aws_lc_rs::digest::SHA256;
use serde::Serialize;

/// Returns the first `byte_count` bytes of the SHA-256 hash of `data`, in hexadecimal.
pub fn compute_digest(data: &(impl AsRef<[u8]> + ?Sized), byte_count: usize) -> String {
    let hash = aws_lc_rs::digest::digest(&SHA256, data.as_ref());
    hash.as_ref().iter().take(byte_count).map(|byte| format!("{byte:02x}")).collect()
}

/// Maps each data key to the result of [`compute_fingerprint`] for its value.
pub type KeyFingerprints = BTreeMap<String, String>;

/// Returns a digest that shows whether `value` changed or is empty. The digest is never printed.
pub fn compute_fingerprint(value: &[u8]) -> String {
    if value.is_empty() { String::new() } else { compute_digest(value, 16) }
}

/// Returns the 8-byte digest of the JSON serialization of `value`.
pub fn compute_json_digest(value: &impl Serialize) -> String {
    compute_digest(&serde_json::to_string(value).unwrap_or_default(), 8)
}
