use std::fmt::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::json;

use super::output::{Failure, Key, Output};
use nvmerail_node::config::Config;
use nvmerail_node::{Checked, Checker};
use nvmerail_proto::text::{Escaped, Size, count};
use nvmerail_tools::progress;

/// Read all that a stopped node holds, and list the damaged keys. It writes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail check -c node/node.toml")]
pub struct Args {
    /// The node's config
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: &Args, output: &mut Output) -> Result<(), Failure> {
    let checker = Checker::open(&Config::load(&args.config)?)?;
    let (total, done) = (checker.total_bytes(), AtomicU64::new(0));
    let measure = || {
        let done = done.load(Ordering::Relaxed);
        (done / total.div_ceil(1000).max(1), Size(done).to_string())
    };
    let drives = progress::show(&format!("checking {}", Size(total)), measure, || checker.run(&done))?;

    let damaged: usize = drives.iter().map(|drive| drive.damaged.len()).sum();
    let unusable = drives.iter().filter(|drive| drive.error.is_some()).count();
    let verdict = match drives.iter().any(|drive| drive.repairable_pages > 0) {
        _ if damaged + unusable > 0 => "damaged",
        true => "repairable",
        false => "ok",
    };
    let report = json!({ "verdict": verdict, "drives": drives.iter().map(to_json).collect::<Vec<_>>() });
    output.report(&report, drives.iter().map(to_text).collect::<String>() + "verdict: " + verdict + "\n")?;
    let findings = [
        (damaged > 0).then(|| format!("{}; store them again, or delete them", count(damaged, "damaged key"))),
        (unusable > 0).then(|| format!("{} that cannot serve", count(unusable, "drive"))),
    ];
    match findings.into_iter().flatten().collect::<Vec<_>>() {
        none if none.is_empty() => Ok(()),
        findings => Err(Failure::damaged(format!("found {}", findings.join(". Also found ")))),
    }
}

fn to_json(drive: &Checked) -> serde_json::Value {
    let damaged = drive.damaged.iter().map(|(key, problem)| {
        let mut entry = json!(Key::new(key));
        entry["problem"] = json!(problem);
        entry
    });
    json!({
        "name": drive.name,
        "error": drive.error,
        "keys": drive.keys,
        "checked_bytes": drive.checked_bytes,
        "repairable_pages": drive.repairable_pages,
        "damaged": damaged.collect::<Vec<_>>(),
    })
}

fn to_text(drive: &Checked) -> String {
    if let Some(error) = &drive.error {
        return format!("{error}\n");
    }
    let (keys, size) = (count(drive.keys, "key"), Size(drive.checked_bytes));
    let mut text = format!("drive {}: {keys} in {size}, {} damaged\n", drive.name, drive.damaged.len());
    if drive.repairable_pages > 0 {
        let pages = count(drive.repairable_pages, "page");
        let _ = writeln!(text, "  {pages} of metadata with one good copy, which the next start repairs");
    }
    for (key, problem) in &drive.damaged {
        let _ = writeln!(text, "  damaged \"{}\": {problem}", Escaped(key));
    }
    text
}
