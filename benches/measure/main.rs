//! `make bench` compares secret-steward with its baselines, and measures it at scale.
//! docs/performance.md describes the method.

mod baselines;
mod constant;
mod copies;
mod growth;
mod large;
mod large_cluster;
mod load;
mod raw_http;
mod reviews;
mod scale;
mod shapes;
mod source_deletion;
mod sources;
mod statistics;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;
mod writes;

use std::cell::LazyCell;

use baselines::Baselines;

const BENCHMARK_NAMES: [&str; 8] =
    ["reviews", "large", "writes", "growth", "sources", "shapes", "copies", "scale"];

fn main() {
    // Cargo adds `--bench`.
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [subcommand, port, tls_dir] = args.as_slice()
        && subcommand == constant::SUBCOMMAND
    {
        return constant::serve(port.parse().unwrap(), tls_dir);
    }
    if let Some(unknown) = args.iter().find(|arg| !BENCHMARK_NAMES.contains(&arg.as_str())) {
        eprintln!(
            "{unknown:?} is not a benchmark; expected one of: {}",
            BENCHMARK_NAMES.join(", ")
        );
        std::process::exit(2);
    }
    let is_selected = |name| args.is_empty() || args.iter().any(|arg| arg == name);

    println!("Each figure is the median of its rounds, with their range.");
    let baselines = LazyCell::new(Baselines::start);
    if is_selected("reviews") {
        reviews::run_benchmark(&baselines);
    }
    if is_selected("large") {
        large::run_benchmark(&baselines);
    }
    if is_selected("writes") {
        writes::run_benchmark(&baselines);
    }
    drop(baselines);
    if is_selected("growth") {
        growth::run_benchmark();
    }
    if is_selected("sources") {
        sources::run_benchmark();
    }
    if is_selected("shapes") {
        shapes::run_benchmark();
    }
    if is_selected("copies") {
        copies::run_benchmark();
    }
    if is_selected("scale") {
        scale::run_benchmark();
    }
}
