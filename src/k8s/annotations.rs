//! An object's annotations, whose values are decoded on demand.
//!
//! Values are not decoded eagerly because `last-applied-configuration` contains a Secret's data,
//! and OpenShift stores a token in an annotation.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::raw::decode;

/// Kubernetes' limit, in bytes, on the total size of an object's annotation keys and values.
pub const MAX_ANNOTATIONS_BYTES: usize = 256 * 1024;

/// An upper bound on the number of distinct keys that fit in [`MAX_ANNOTATIONS_BYTES`].
const MAX_KEYS: usize = 100_000;

#[derive(Default)]
pub struct Annotations<'a>(BTreeMap<String, &'a RawValue>);

impl Annotations<'_> {
    pub fn get(&self, key: &str) -> Option<String> {
        decode(self.0.get(key).copied())
    }

    /// Returns the value of `key`, or `None` if its JSON text exceeds `max_bytes`. This avoids
    /// decoding a large value such as `last-applied-configuration`.
    pub fn get_with_limit(&self, key: &str, max_bytes: usize) -> Option<String> {
        decode(self.0.get(key).copied().filter(|value| value.get().len() <= max_bytes))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn has_value(&self, key: &str, value: &str) -> bool {
        self.get(key).as_deref() == Some(value)
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.has_value(key, "true")
    }

    /// Returns whether Go's `strconv.ParseBool` parses the value of `key` as true.
    pub fn is_true_in_go(&self, key: &str) -> bool {
        matches!(self.get(key).as_deref(), Some("true" | "True" | "TRUE" | "t" | "T" | "1"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the size that counts toward [`MAX_ANNOTATIONS_BYTES`], excluding each annotation
    /// whose key satisfies `is_excluded`.
    pub fn size_excluding(&self, is_excluded: impl Fn(&str) -> bool) -> usize {
        let counted = self.0.iter().filter(|(key, _)| !is_excluded(key));
        counted.map(|(key, value)| key.len() + decoded_len(value.get())).sum()
    }
}

/// Returns the decoded length, in bytes, of the JSON string literal `json`.
fn decoded_len(json: &str) -> usize {
    let mut encoding_overhead = 2;
    let mut remaining = json;
    while let Some((_, escape)) = remaining.split_once('\\') {
        let hex = escape.strip_prefix('u').and_then(|digits| digits.get(..4));
        encoding_overhead += match hex.and_then(|hex| u32::from_str_radix(hex, 16).ok()) {
            // Each half of a surrogate pair encodes two of the character's four UTF-8 bytes.
            Some(code) => 6 - char::from_u32(code).map_or(2, char::len_utf8),
            None => 1,
        };
        remaining = escape.get(1..).unwrap_or_default();
    }
    json.len().saturating_sub(encoding_overhead)
}

impl<'de: 'a, 'a> Deserialize<'de> for Annotations<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnnotationsVisitor;

        impl<'de> Visitor<'de> for AnnotationsVisitor {
            type Value = Annotations<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a map of annotations")
            }

            fn visit_unit<E>(self) -> Result<Self::Value, E> {
                Ok(Annotations::default())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
                let mut map = BTreeMap::new();
                while let Some((key, value)) = entries.next_entry()? {
                    if map.len() == MAX_KEYS {
                        return Err(A::Error::custom("more than 100,000 annotations"));
                    }
                    map.insert(key, value);
                }
                Ok(Annotations(map))
            }
        }

        deserializer.deserialize_any(AnnotationsVisitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoded_len_matches_serde() {
        for json in [r#""""#, r#""a\"b\\u0041\n""#, r#""\u003c\u00e9\u2028é""#, r#""\ud83d\ude00""#]
        {
            let decoded: String = serde_json::from_str(json).unwrap();
            assert_eq!(decoded_len(json), decoded.len(), "{json}");
        }
    }
}
