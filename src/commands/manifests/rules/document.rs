//! Parses one YAML or JSON document as kubectl does, or rejects it. Errors never include the
//! parser's own message, which can contain a Secret's value.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Error, MergeKeyPolicy, NonFiniteFloatPolicy, Options};

use crate::k8s::object::Labels;

/// The maximum number of nodes, and the maximum size, that alias expansion may add to one document.
const MAX_ALIAS_NODES: usize = 100_000;
const MAX_ALIAS_MIB: usize = 8;
const MAX_DEPTH: usize = 100;

/// The parser's result for an unquoted scalar such as `12e03456`, which overflows a float.
pub const OVERFLOWED_NUMBER: &str = ".inf";

/// Calls `visit` with the object in `content`, or with each item if the document is a list.
pub fn for_each_object(
    content: String,
    first_line: usize,
    mut visit: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let text = content.trim_start_matches('\u{feff}');
    // kubectl also accepts concatenated JSON objects, as jq prints them, which are not valid YAML.
    let create_deserializer = || serde_json::Deserializer::from_str(text);
    if create_deserializer().into_iter::<IgnoredAny>().all(|value| value.is_ok()) {
        return create_deserializer().into_iter().try_for_each(|document| {
            visit_objects(
                document.map_err(|_| anyhow!("the document is not a Kubernetes object"))?,
                &mut visit,
            )
        });
    }
    ensure!(
        !text.contains(['\u{85}', '\u{2028}', '\u{2029}']),
        "the document has a Unicode line separator, which only some parsers treat as a line break. \
         Remove or escape it"
    );
    let sanitize = |error| sanitize_error(&error, first_line);
    if text.contains("<<") {
        let mut literal_merge_options = build_parser_options(text);
        literal_merge_options.merge_keys = MergeKeyPolicy::AsOrdinary;
        let scan: MergeKeyScan =
            serde_saphyr::from_str_with_options(text, literal_merge_options).map_err(sanitize)?;
        ensure!(
            !scan.has_ambiguous_merge,
            "a merge key (<<) repeats an earlier key, and parsers differ on which takes \
             precedence. Put << first, or remove one"
        );
    }
    let document =
        serde_saphyr::from_str_with_options(text, build_parser_options(text)).map_err(sanitize)?;
    // Free the text before visiting the items, because one list can fill a large file.
    drop(content);
    visit_objects(document, &mut visit)
}

/// Returns the value at the JSON pointer `path`, or null.
pub fn value_at<'a>(object: &'a Value, path: &str) -> &'a Value {
    object.pointer(path).unwrap_or_default()
}

/// Returns the string at the JSON pointer `path`, or `None` if it is missing or empty.
pub fn string_at<'a>(object: &'a Value, path: &str) -> Option<&'a str> {
    object.pointer(path)?.as_str().filter(|text| !text.is_empty())
}

/// Yields nothing if `list` is not an array.
pub fn array_items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A null value becomes an empty string, as it does in the API server.
pub fn read_string_map(parent: &Value, field: &str) -> Result<Labels> {
    let map = Option::<BTreeMap<String, Option<String>>>::deserialize(
        parent.get(field).unwrap_or_default(),
    );
    let map = map.map_err(|_| {
        anyhow!("the values in {field} must all be strings: quote numbers, true and false")
    })?;
    Ok(map.into_iter().flatten().map(|(key, value)| (key, value.unwrap_or_default())).collect())
}

/// Parses YAML that a manifest embeds as a string, such as Helm values.
pub fn parse_yaml(text: &str) -> Option<Value> {
    serde_saphyr::from_str_with_options(text, build_parser_options(text)).ok()
}

fn build_parser_options(text: &str) -> Options {
    serde_saphyr::options! {
        // Helm templates often repeat a label key. The last occurrence takes precedence.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        emit_comments: false,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIAS_NODES },
        budget: serde_saphyr::budget! {
            max_total_scalar_bytes: text.len() + MAX_ALIAS_MIB * 1024 * 1024,
            max_depth: MAX_DEPTH,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn sanitize_error(error: &Error, first_line: usize) -> anyhow::Error {
    let line = first_line as u64
        + error.location().map_or(0, |location| location.line().saturating_sub(1));
    match error {
        Error::AliasError { error, .. } => sanitize_error(error, first_line),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => anyhow!(
            "the aliases add over {MAX_ALIAS_NODES} nodes or {MAX_ALIAS_MIB} MiB, or the document \
             is over {MAX_DEPTH} levels deep"
        ),
        Error::MultipleDocuments { .. } => {
            anyhow!(
                "kubectl would skip the content after line {line}. Insert a --- separator before \
                 that content"
            )
        }
        _ => anyhow!("line {line} is neither YAML nor JSON, or is not part of a Kubernetes object"),
    }
}

/// `document` is `None` if it is empty, as when a template renders nothing.
fn visit_objects(
    document: Option<ManifestDocument>,
    visit: &mut impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let Some(ManifestDocument { fields, items }) = document else { return Ok(()) };
    let Some(items) = items else { return visit(fields.into()) };
    let kind = fields.get("kind").and_then(|kind| kind.as_str()?.strip_suffix("List"));
    let kind =
        kind.ok_or_else(|| anyhow!("the document has items, so its kind must end in List"))?;
    for ListItem(json) in items {
        let mut item: ManifestDocument = serde_json::from_str(&json)
            .map_err(|_| anyhow!("an item is not a Kubernetes object"))?;
        // The API server omits `kind` and `apiVersion` from the items of a typed list such as
        // SecretList.
        item.fields.entry("kind").or_insert(kind.into());
        item.fields.entry("apiVersion").or_insert(fields.get("apiVersion").cloned().into());
        visit_objects(Some(item), visit)?;
    }
    Ok(())
}

struct ManifestDocument {
    fields: Map<String, Value>,
    items: Option<Vec<ListItem>>,
}

/// A list item as JSON text, which takes about 5% of the memory of a `Value`.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct ListItem(Box<str>);

impl From<Value> for ListItem {
    fn from(item: Value) -> Self {
        Self(item.to_string().into())
    }
}

impl<'de> Deserialize<'de> for ManifestDocument {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self { fields: Map::new(), items: None })
    }
}

impl<'de> Visitor<'de> for ManifestDocument {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            if key == "items" {
                self.items = Some(entries.next_value::<Option<_>>()?.unwrap_or_default());
            } else {
                self.fields.insert(key, entries.next_value()?);
            }
        }
        Ok(self)
    }
}

/// Scans the keys of a map, or of the maps in a list, in document order to detect ambiguous merge
/// keys.
#[derive(Default)]
struct MergeKeyScan {
    keys: BTreeSet<String>,
    has_repeated_key: bool,
    /// True if, at this level or below, `<<` merges a key twice or merges a key that the map
    /// already has.
    has_ambiguous_merge: bool,
}

impl<'de> Deserialize<'de> for MergeKeyScan {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for MergeKeyScan {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry::<String, Self>()? {
            self.has_ambiguous_merge |= value.has_ambiguous_merge;
            if key == "<<" {
                self.has_ambiguous_merge |=
                    value.has_repeated_key || !self.keys.is_disjoint(&value.keys);
                self.keys.extend(value.keys);
            } else {
                self.has_repeated_key |= !self.keys.insert(key);
            }
        }
        Ok(self)
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Self>()? {
            self.has_ambiguous_merge |= item.has_ambiguous_merge;
            self.has_repeated_key |= item.has_repeated_key;
            self.keys.extend(item.keys);
        }
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}
