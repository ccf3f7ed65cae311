//! The manifests that install the replicator itself: its Deployment, or a release of its chart.

mod argo_cd;
pub mod chart;
pub mod declaration;
pub mod document_id;
pub mod documents;
mod flux;
mod values;
mod version_range;

#[cfg(test)]
mod tests;
