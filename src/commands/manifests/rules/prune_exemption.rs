//! The labels and annotations with which Helm, Argo CD and Flux keep an object whose manifest is
//! removed.

use serde_json::Value;

use super::document::value_at;

/// Returns the label or annotation that exempts the object with `metadata` from pruning. Each tool
/// honors only its own, so none applies to an object that another of the tools manages.
pub fn find_prune_exemption(metadata: &Value) -> Option<&'static str> {
    let get_entry = |map: &str, key: &str| {
        value_at(metadata, map).get(key).and_then(Value::as_str).map(str::trim)
    };
    let get_annotation = |key| get_entry("/annotations", key);
    let is_flux_option_disabled = |key| {
        let values = [get_annotation(key), get_entry("/labels", key)];
        values.into_iter().flatten().any(|value| value.eq_ignore_ascii_case("disabled"))
    };
    let argo_options = get_annotation("argocd.argoproj.io/sync-options").unwrap_or_default();
    // For each tool: its exemption, whether the object has it, and whether the tool manages the
    // object.
    let tools = [
        (
            "helm.sh/resource-policy: keep",
            get_annotation("helm.sh/resource-policy") == Some("keep"),
            get_annotation("meta.helm.sh/release-name").is_some(),
        ),
        (
            "argocd.argoproj.io/sync-options: Prune=false",
            argo_options.split(',').any(|option| option.trim() == "Prune=false"),
            get_annotation("argocd.argoproj.io/tracking-id").is_some()
                || get_entry("/labels", "argocd.argoproj.io/instance").is_some(),
        ),
        (
            "kustomize.toolkit.fluxcd.io/prune: disabled",
            is_flux_option_disabled("kustomize.toolkit.fluxcd.io/prune"),
            get_entry("/labels", "kustomize.toolkit.fluxcd.io/name").is_some(),
        ),
    ];
    let has_known_tool = tools.iter().any(|(.., is_managed)| *is_managed);
    let mut applicable =
        tools.into_iter().filter(|(.., is_managed)| *is_managed || !has_known_tool);
    applicable.find(|(_, is_exempt, _)| *is_exempt).map(|(exemption, ..)| exemption)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn exemption_applies_only_under_its_own_tool() {
        let helm_keep = json!({"annotations": {"helm.sh/resource-policy": "keep"}});
        let argo_keep = json!({"annotations": {"argocd.argoproj.io/sync-options": "Replace=true, Prune=false"}});
        let flux_keep = json!({"labels": {"kustomize.toolkit.fluxcd.io/prune": "Disabled"}});
        let helm = json!({"annotations": {"meta.helm.sh/release-name": "r"}});
        let argo = json!({"annotations": {"argocd.argoproj.io/tracking-id": "a"}});
        let flux = json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "k"}});
        for (exemption, expected) in [
            (helm_keep, [true, true, false, false]),
            (argo_keep, [true, false, true, false]),
            (flux_keep, [true, false, false, true]),
            (
                json!({"annotations": {"argocd.argoproj.io/sync-options": "Delete=false"}}),
                [false; 4],
            ),
        ] {
            let actual = [&json!({}), &helm, &argo, &flux].map(|tool| {
                let mut metadata = exemption.clone();
                json_patch::merge(&mut metadata, tool);
                find_prune_exemption(&metadata).is_some()
            });
            assert_eq!(actual, expected, "{exemption}");
        }
    }
}
