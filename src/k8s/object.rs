//! A borrowed view of a Kubernetes object.
//!
//! Content remains raw JSON in the input buffer, so a Secret's data is never copied or decoded. No
//! type in this module implements `Debug`, so none can be logged.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::annotations::Annotations;
use super::raw::decode;

pub type Labels = BTreeMap<String, String>;

/// The union of the fields of all reviewed kinds, so that one deserialization pass reads any
/// review.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Object<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
    #[serde(borrow, default, deserialize_with = "deserialize_references")]
    pub secrets: Vec<RawObjectReference<'a>>,
    #[serde(borrow, default, deserialize_with = "deserialize_references")]
    pub image_pull_secrets: Vec<RawObjectReference<'a>>,
    data: Option<&'a RawValue>,
    r#type: Option<&'a RawValue>,
    binary_data: Option<&'a RawValue>,
}

impl<'a> Object<'a> {
    /// Compares the raw JSON content, which is much cheaper than comparing [`keys`](Self::keys).
    pub fn has_same_content(&self, other: &Self) -> bool {
        let content =
            |object: &Self| [object.data, object.binary_data].map(|map| map.map(RawValue::get));
        content(self) == content(other)
    }

    pub fn has_data(&self) -> bool {
        self.data.is_some()
    }

    pub fn is_token_secret(&self) -> bool {
        self.secret_type() == Some("kubernetes.io/service-account-token")
    }

    pub fn secret_type(&self) -> Option<&'a str> {
        decode(self.r#type)
    }

    /// Maps each content key to whether its value is non-empty. The values are not decoded.
    pub fn keys(&self) -> Option<BTreeMap<&'a str, bool>> {
        let content = self.content()?.into_iter();
        Some(content.map(|(key, value)| (key, !matches!(value.get(), r#""""# | "null"))).collect())
    }

    /// Maps each content key to its raw JSON value. The API server's encoding is canonical.
    pub fn content(&self) -> Option<BTreeMap<&'a str, &'a RawValue>> {
        // No valid Secret exceeds this size, and indexing a larger map would use a lot of memory.
        const MAX_DATA_BYTES: usize = 4 * 1024 * 1024;
        let mut content = BTreeMap::new();
        for map in [self.data, self.binary_data].into_iter().flatten() {
            content
                .append(&mut decode(Some(map).filter(|json| json.get().len() <= MAX_DATA_BYTES))?);
        }
        Some(content)
    }
}

/// An object as the metadata-only API returns it.
#[derive(Deserialize)]
pub struct PartialObject<'a> {
    #[serde(borrow)]
    pub metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata<'a> {
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    #[serde(borrow)]
    pub annotations: Annotations<'a>,
    pub managed_fields: Option<&'a RawValue>,
    /// The field manager that the admission request names, if any. Set only on the request's new
    /// object.
    #[serde(skip)]
    pub field_manager: String,
    labels: Option<&'a RawValue>,
    owner_references: Option<&'a RawValue>,
    creation_timestamp: Option<&'a RawValue>,
    deletion_timestamp: Option<&'a RawValue>,
}

impl Metadata<'_> {
    /// Returns whether the object has no UID, which means that the client built it from a manifest.
    /// A client that read the object first sends its UID back.
    pub fn is_replace(&self) -> bool {
        self.uid.is_empty()
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn labels(&self) -> Labels {
        decode(self.labels).unwrap_or_default()
    }

    /// Returns the UID of the owner with the given `kind` and `name`.
    pub fn owner_uid(&self, kind: &str, name: &str) -> Option<String> {
        self.owners().find(|owner| owner.kind == kind && owner.name == name).map(|owner| owner.uid)
    }

    pub fn has_owners(&self) -> bool {
        self.owner_references.is_some()
    }

    pub fn controller(&self) -> Option<OwnerReference> {
        self.owners().find(|owner| owner.controller == Some(true))
    }

    /// Returns the end of the deletion grace period, if the object is being deleted.
    pub fn deletion_timestamp(&self) -> Option<jiff::Timestamp> {
        decode(self.deletion_timestamp)
    }

    pub fn creation_timestamp(&self) -> jiff::Timestamp {
        decode(self.creation_timestamp).unwrap_or_default()
    }

    pub fn owners(&self) -> impl Iterator<Item = OwnerReference> {
        decode::<Vec<_>>(self.owner_references).into_iter().flatten()
    }
}

/// An entry of a ServiceAccount's `secrets` or `imagePullSecrets` list. It is fully decoded only
/// when a patch includes it.
#[derive(Clone, Copy, Deserialize)]
pub struct RawObjectReference<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> RawObjectReference<'a> {
    /// Returns the entry's name. If the name can't be decoded, returns the entry's JSON text, which
    /// still distinguishes it from other entries.
    pub fn name(self) -> &'a str {
        #[derive(Deserialize)]
        struct NameField<'a> {
            name: &'a str,
        }

        decode(Some(self.0)).map_or(self.0.get(), |field: NameField| field.name)
    }

    pub fn decode(self) -> ObjectReference {
        decode(Some(self.0)).unwrap_or_default()
    }
}

/// A list in a patch is copied several times, so its length and size are limited.
const MAX_REFERENCES: usize = 10_000;
const MAX_LIST_BYTES: usize = 1024 * 1024;

fn deserialize_references<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<RawObjectReference<'de>>, D::Error> {
    struct ReferencesVisitor;

    impl<'de> Visitor<'de> for ReferencesVisitor {
        type Value = Vec<RawObjectReference<'de>>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list of references")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let mut list = Vec::new();
            let mut total_bytes = 0;
            while let Some(item) = items.next_element::<RawObjectReference>()? {
                total_bytes += item.0.get().len();
                if list.len() == MAX_REFERENCES || total_bytes > MAX_LIST_BYTES {
                    return Err(A::Error::custom("the list exceeds 10,000 entries or 1 MiB"));
                }
                list.push(item);
            }
            Ok(list)
        }
    }

    deserializer.deserialize_any(ReferencesVisitor)
}
