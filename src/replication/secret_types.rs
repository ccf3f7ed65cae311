//! Finds the Secrets whose type differs from a source's, without reading any Secret's data.

use std::collections::BTreeSet;

use hyper::header::{ACCEPT, HeaderValue};
use kube::api::{GetParams, Request};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::{ApiError, ApiErrorKind};
use crate::cluster::scope::{Resource, Scope, escape_field_value};
use crate::k8s::object_key::{ObjectKey, Revision};

/// The format that `kubectl get` prints. A Secret's row has its type, which the metadata-only format
/// omits, and no data.
const TABLE: HeaderValue = HeaderValue::from_static("application/json;as=Table;v=v1;g=meta.k8s.io");

#[derive(Deserialize)]
struct SecretTable {
    rows: [SecretRow; 1],
}

#[derive(Deserialize)]
struct SecretRow {
    /// The columns are Name, Type, Data and Age.
    cells: (IgnoredAny, String, IgnoredAny, IgnoredAny),
    object: RowObject,
}

#[derive(Deserialize)]
struct RowObject {
    metadata: RowMetadata,
}

#[derive(Deserialize)]
struct RowMetadata {
    uid: String,
}

/// Returns the UIDs of the Secrets that have the name of `source` and another type. Returns `None`
/// if `source` no longer has the UID in `revision`.
pub async fn list_type_conflicts(
    api: &Api,
    source: &ObjectKey,
    revision: &Revision,
) -> Result<Option<BTreeSet<String>>, ApiError> {
    let SecretRow { cells: (_, secret_type, ..), object } = get_secret_row(api, source).await?;
    if object.metadata.uid != revision.uid {
        return Ok(None);
    }
    let selector = format!("type!={}", escape_field_value(&secret_type));
    let scope =
        Resource::SECRETS.cluster_wide().with_name(&source.name).with_field_selector(&selector);
    let mut uids = BTreeSet::new();
    let add_uid = |secret: &ObjectView| uids.extend([secret.uid.clone()]);
    api.list(scope, ListConsistency::CacheNotOlderThan(&revision.resource_version), add_uid)
        .await?;
    Ok(Some(uids))
}

async fn get_secret_row(api: &Api, secret: &ObjectKey) -> Result<SecretRow, ApiError> {
    let scope = Scope::from(secret);
    let mut request = Request::new(api.raw_api(scope)?.resource_url())
        .get(&secret.name, &GetParams::default())
        .map_err(|_| api.record_error("get", scope, ApiErrorKind::InvalidName))?;
    request.headers_mut().insert(ACCEPT, TABLE);
    let response = api.client().request_text(request).await?;
    let SecretTable { rows: [row] } = serde_json::from_str(&response)
        .map_err(|error| api.record_error("get", scope, error.into()))?;
    Ok(row)
}
