//! Checks whether a Secret is in the watch cache of each running secret-steward server. The servers
//! evaluate their caches, which lag behind a test's own reads.

use std::collections::HashSet;
use std::fs;
use std::sync::Mutex;

use super::log_reader::LogReader;

/// Precedes the resourceVersion in the trace log.
const INDEXED_PREFIX: &str = r#"indexed watch=Objects(Secret) version=""#;

static SERVERS: Mutex<Vec<Server>> = Mutex::new(Vec::new());

struct Server {
    api_server_url: String,
    process_id: u32,
    /// Distinguishes the server from a later process with the same ID.
    start_time: String,
    log_path: String,
    log: LogReader,
    indexed_versions: HashSet<String>,
}

impl Server {
    fn is_running_on(&self, api_server_url: &str) -> bool {
        self.api_server_url == api_server_url
            && read_process_status(self.process_id).is_some_and(|status| {
                status.start_time == self.start_time && ["R", "S", "D"].contains(&&*status.state)
            })
    }

    fn read_indexed_versions(&mut self) -> &HashSet<String> {
        let lines = self.log.read_new_lines();
        let suffixes = lines.split(INDEXED_PREFIX).skip(1);
        self.indexed_versions
            .extend(suffixes.map(|suffix| suffix.split_once('"').unwrap().0.into()));
        &self.indexed_versions
    }
}

pub fn register_server(api_server_url: &str, process_id: u32, log_path: &str) {
    SERVERS.lock().unwrap().push(Server {
        api_server_url: api_server_url.into(),
        process_id,
        start_time: read_process_status(process_id).unwrap().start_time,
        log_path: log_path.into(),
        log: LogReader::new(log_path),
        indexed_versions: HashSet::new(),
    });
}

/// Returns whether every server of the cluster at `api_server_url` has indexed the Secret with the
/// resourceVersion `version`. Ignores a server that is stopped, or whose log shows no watch of
/// Secrets.
pub fn is_indexed_by_all_servers(api_server_url: &str, version: &str) -> bool {
    let mut servers = SERVERS.lock().unwrap();
    servers.iter_mut().filter(|server| server.is_running_on(api_server_url)).all(|server| {
        let versions = server.read_indexed_versions();
        versions.is_empty() || versions.contains(version)
    })
}

/// Whether the log of a running server contains `text`.
pub fn is_logged_by_any_server(api_server_url: &str, text: &str) -> bool {
    SERVERS.lock().unwrap().iter().any(|server| {
        server.is_running_on(api_server_url)
            && fs::read_to_string(&server.log_path).is_ok_and(|log| log.contains(text))
    })
}

struct ProcessStatus {
    state: String,
    start_time: String,
}

/// Returns the fields 3 and 22 of `/proc/PID/stat`, or `None` if the process does not exist.
fn read_process_status(process_id: u32) -> Option<ProcessStatus> {
    let stat = fs::read_to_string(format!("/proc/{process_id}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').map(String::from);
    Some(ProcessStatus { state: fields.next()?, start_time: fields.nth(18)? })
}
