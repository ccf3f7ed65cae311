//! Measures the commands and a restart on inputs that are costly for other reasons than the number
//! of Secrets. Each input has two sizes, of which the second is ten times the first.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::large_cluster::{measure_command, measure_cpu_seconds, start_synced_server};
use crate::statistics::Target::AtMost;
use crate::statistics::{ROUNDS, Samples};
use crate::support::api::{get_metadata, merge_json};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::consumers::create_crd;
use crate::support::doubles::replicator::{Generation, ReplicatorDeployment};
use crate::support::git::with_namespace;
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_named_secret};
use crate::support::parallel::run_in_parallel;
use crate::support::process::find_free_port;
use crate::support::programs::cli::build_steward_command;
use crate::support::steward::install_chart_with_port;
use crate::support::wait::{wait_until, wait_until_with_timeout};
use crate::support::{
    REPLICATE_FROM, REPLICATE_TO, REPLICATED_FROM_VERSION, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

struct Fixture {
    control_plane: ControlPlane,
    port: u16,
    platform: Namespace,
}

pub fn run_benchmark() {
    let control_plane = ControlPlane::start("1.34");
    // Only this generation lets a second source overwrite copies, which the preview must check.
    let _replicator = ReplicatorDeployment::create(&control_plane, Generation::Legacy, &[]);
    let port = find_free_port();
    install_chart_with_port(&control_plane, port, &[]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let fixture = Fixture { control_plane, port, platform };
    // The server publishes the replicator's configuration, which the commands read.
    drop(start_synced_server(&fixture.control_plane, port, &[]));
    fixture.measure_pulled_config_maps();
    let teams = fixture.measure_source_move();
    fixture.measure_restart(&teams);
    fixture.measure_custom_kinds();
}

impl Fixture {
    fn write_manifest(&self, manifest: &Value) -> String {
        self.control_plane.dir.write("manifest.json", manifest.to_string())
    }

    fn measure_pulled_config_maps(&self) {
        let Self { control_plane, platform, .. } = self;
        let team = Namespace::new(control_plane, "pulling");
        let manifest = with_namespace(platform, &build_named_secret("new", json!({})));
        let manifest_path = self.write_manifest(&manifest);
        for (first_index, count) in [(0, 40), (40, 400)] {
            run_in_parallel(count - first_index, |offset| {
                let name = format!("bundle-{}", first_index + offset);
                let build_config_map = |annotations: Value| {
                    let data = json!({"k": format!("{name:>10}").repeat(25_000)});
                    json!({"metadata": {"name": name, "annotations": annotations}, "data": data})
                };
                let allow_list =
                    json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: team.name});
                let source = platform.create("configmaps", &build_config_map(allow_list));
                let pull = json!({
                    REPLICATE_FROM: format!("{platform}/{name}"),
                    REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion"),
                });
                team.create("configmaps", &build_config_map(pull));
            });
            println!("\n{count} pulled ConfigMaps of 250 kB: peak memory in MiB");
            for (arguments, expected) in [
                (&["list", "-A"][..], "bundle-0"),
                (&["status"], "enforce"),
                (&["audit", "-A", "-ojson"], "findings"),
                (&["explain", "-f", &manifest_path], "no harmful change"),
            ] {
                let mut command = build_steward_command(control_plane);
                let cost = measure_command(control_plane, command.args(arguments), expected);
                let label = format!("{}, in {:.1} s", arguments[0], cost.seconds);
                Samples(vec![cost.peak_memory]).print_with_target(&label, AtMost(40.0));
            }
        }
        for namespace in [platform, &team] {
            control_plane.api.delete(&namespace.path("configmaps")).assert_ok();
        }
    }

    /// Returns the namespaces that it creates.
    fn measure_source_move(&self) -> Vec<Namespace> {
        let Self { control_plane, platform, .. } = self;
        let secret = build_named_secret("moved", json!({REPLICATE_TO: "team-.*"}));
        let source = platform.create("secrets", &secret);
        let successor = Namespace::new_enforced(control_plane, "successor");
        let manifest_path = self.write_manifest(&with_namespace(&successor, &secret));
        let mut teams = Vec::new();
        println!("\nexplain -f of a second source with the same name: CPU time in seconds");
        let [small, large] = [400, 4000].map(|count| {
            let first_index = teams.len();
            teams.extend((first_index..count).map(|index| {
                Namespace::with_name(control_plane, &format!("team-{index:04}"), json!({}))
            }));
            run_in_parallel(count - first_index, |offset| {
                teams[first_index + offset].create_copy(&source)
            });
            let arguments = ["explain", "-f", &manifest_path];
            let measure = |_| measure_cpu_seconds(control_plane, &arguments, "no harmful change");
            let samples = Samples::from_iter((0..ROUNDS).map(measure));
            samples.print(&format!("{count} namespaces"));
            samples
        });
        large.divide_by(&small).print_with_target("growth", AtMost(12.0));
        teams
    }

    fn measure_restart(&self, teams: &[Namespace]) {
        let Self { control_plane, port, platform } = self;
        let flags = ["--hold-above=10", "--cleanup-delay=1s", "--no-resync"];
        println!("\nA restart with held copies: requests that create an Event");
        for count in [240, 2400] {
            let name = format!("held-{count}");
            let targets = Vec::from_iter(teams[..count].iter().map(|team| team.name.as_str()));
            let secret = build_named_secret(&name, json!({REPLICATE_TO: targets.join(",")}));
            let source = platform.create("secrets", &secret);
            run_in_parallel(count, |index| teams[index].create_copy(&source));
            let last_copy =
                control_plane.api.get(&teams[count - 1].path(&format!("secrets/{name}")));
            let first_server = start_synced_server(control_plane, *port, &flags);
            wait_until("the inventory", || {
                let inventories = control_plane.api.get_response(INVENTORIES_PATH).text;
                inventories.contains(get_metadata(&last_copy, "uid"))
            });
            let narrowed =
                merge_json(&secret, &json!({"metadata": {"annotations": {REPLICATE_TO: ""}}}));
            control_plane
                .api
                .merge_patch(&platform.path(&format!("secrets/{name}")), &narrowed)
                .assert_ok();
            let events_path = format!(
                "/api/v1/events?fieldSelector=reason%3DCopyHeld,involvedObject.name%3D{name}"
            );
            wait_until_with_timeout(Duration::from_mins(3), "an Event on each copy", || {
                sleep(Duration::from_secs(1));
                control_plane.api.list(&events_path).len() >= count
            });
            drop(first_server);

            let restarted_at = jiff::Timestamp::now();
            let steward = start_synced_server(control_plane, *port, &flags);
            steward.wait_for_log(&format!("Holding {count} copies"));
            sleep(Duration::from_secs(5));
            let mut requests = control_plane.list_steward_requests_since(restarted_at);
            requests.retain(|request| {
                let object = &request["objectRef"];
                // The check that the webhooks are active causes an Event of its own.
                let is_probe =
                    object["namespace"].as_str().is_some_and(|name| name.starts_with("probe"));
                request["verb"] == "create" && object["resource"] == "events" && !is_probe
            });
            Samples(vec![requests.len() as f64])
                .print_with_target(&format!("{count} held copies"), AtMost(0.0));
        }
    }

    fn measure_custom_kinds(&self) {
        let Self { control_plane, platform, .. } = self;
        platform.create("secrets", &build_named_secret("plain", json!({})));
        let count_lists = || -> f64 {
            let metrics = control_plane.api.get_response("/metrics").text;
            let series = metrics.lines().filter(|line| {
                line.starts_with("apiserver_request_total{")
                    && line.contains(".example.com")
                    && line.contains(r#"verb="LIST""#)
            });
            series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
        };
        println!("\nexplain beside custom kinds: list requests for each kind");
        // The garbage collector would also list each new kind.
        control_plane.while_controllers_paused(|| {
            for (first_index, count) in [(0, 10), (10, 100)] {
                for index in first_index..count {
                    let group = format!("group-{index}.example.com");
                    create_crd(&control_plane.api, &group, "Widget", "Namespaced");
                }
                let lists_before = count_lists();
                let mut command = build_steward_command(control_plane);
                command.args(["explain", "secret/plain", "-n", &platform.name]);
                let cost = measure_command(control_plane, &mut command, "Consumers");
                let lists_per_kind = (count_lists() - lists_before) / count as f64;
                let label = format!("{count} kinds, in {:.1} s", cost.seconds);
                Samples(vec![lists_per_kind]).print_with_target(&label, AtMost(1.0));
            }
        });
    }
}
