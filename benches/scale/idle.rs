//! The CPU that a node takes while no client asks anything of it.

use std::path::Path;
use std::time::{Duration, Instant};

use nvmerail::config::Backend;
use nvmerail::node::Scaffold;

use super::server::{Server, folder_with};
use super::target::Target;
use super::{MIB, Outcome};

/// With their drives and workers.
const NODES: [(Backend, usize, usize); 8] = [
    (Backend::Uring, 8, 8),
    (Backend::Uring, 24, 16),
    (Backend::Uring, 24, 128),
    (Backend::Uring, 24, 256),
    (Backend::Uring, 64, 64),
    (Backend::Uring, 64, 256),
    (Backend::Spdk, 8, 8),
    (Backend::Spdk, 24, 16),
];
/// What each drive holds, as the size and the number of its values.
const CONTENTS: [(&str, usize, usize); 4] =
    [("nothing", 0, 0), ("4 KiB", 4096, 1000), ("512 KiB", MIB / 2, 160), ("1 MiB", MIB, 80)];
const DRIVE_MIB: usize = 128;
/// Too short for the scrub to finish a pass.
const TIME: Duration = Duration::from_secs(10);

pub fn run() -> Outcome {
    println!("idle: a node with metrics and a silent client, for {TIME:?}");
    println!(" backend  drives  workers  the scrub reads reads a second  % of a core");
    for (backend, drives, workers) in NODES {
        if backend == Backend::Spdk && !Target::is_installed() {
            println!("{backend:>8} was not measured: nvmf_tgt is not installed; see docs/spdk.md");
            continue;
        }
        for (what, size, keys) in CONTENTS {
            let (reads, share) = measure(backend, drives, workers, size, keys)?;
            println!("{backend:>8} {drives:7} {workers:8} {what:>16} {reads:14.0} {:12.2}", 100.0 * share);
        }
    }
    Ok(())
}

/// Returns the drives' reads in a second, and the share of one core.
fn measure(backend: Backend, drives: usize, workers: usize, size: usize, keys: usize) -> Outcome<(f64, f64)> {
    let folder = folder_with(Scaffold::new().drives(drives).drive_size((DRIVE_MIB * MIB) as u64))?;
    fill(folder.path(), size, keys * drives)?;
    let files: Vec<_> = (0..drives).map(|number| format!("drive-{number}.img")).collect();
    let target = (backend == Backend::Spdk).then(|| Target::export(folder.path(), &files)).transpose()?;
    let names = target.as_ref().map_or(&files, |target| &target.drives);
    let config = format!(
        "backend = '{backend}'\nmetrics = '127.0.0.1:0'\nmemory.per_worker = '16MiB'\n\
         [[shard]]\nlisten = ['tcp://127.0.0.1:0']\nworkers = {workers}\ndrives = {names:?}\n"
    );
    std::fs::write(folder.path().join("node.toml"), config)?;
    watch(&Server::start(folder.path())?, keys > 0)
}

fn fill(folder: &Path, size: usize, keys: usize) -> Outcome {
    let server = Server::start(folder)?;
    let (mut client, value) = (server.client()?, vec![1; size]);
    Ok((0..keys).try_for_each(|key| client.put(key.to_string(), &value).map(drop))?)
}

fn watch(server: &Server, is_scrubbing: bool) -> Outcome<(f64, f64)> {
    let mut client = server.client()?;
    let mut reads = || -> Outcome<u64> {
        let status = client.status()?;
        if status.degraded || is_scrubbing && status.drives().any(|drive| drive.scrub_passes > 0) {
            return Err("a drive has failed or its scrub has ended, so the figure would be too low".into());
        }
        Ok(status.drives().map(|drive| drive.reads).sum())
    };
    std::thread::sleep(Duration::from_secs(2));
    let (read_before, used_before, began) = (reads()?, server.cpu_time()?, Instant::now());
    std::thread::sleep(TIME);
    let (used, seconds) = (server.cpu_time()? - used_before, began.elapsed().as_secs_f64());
    Ok(((reads()? - read_before) as f64 / seconds, used.as_secs_f64() / seconds))
}
