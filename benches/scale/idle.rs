//! The CPU that a node takes while no client asks anything of it.

use std::time::{Duration, Instant};

use nvmerail::node::Scaffold;

use super::server::{Server, folder_with};
use super::{MIB, Outcome};

const DRIVES: usize = 8;
const WORKERS: usize = 8;
const DRIVE_MIB: usize = 192;
/// Too short for the scrub to finish a pass.
const TIME: Duration = Duration::from_secs(10);

pub fn run() -> Outcome {
    println!("idle: {DRIVES} drives, {WORKERS} workers and a silent client, for {TIME:?}");
    println!("{:>24} {:>14} {:>12}", "the scrub reads", "reads a second", "% of a core");
    for (what, size, keys) in [
        ("nothing", 0, 0),
        ("values of 1 MiB", MIB, 130),
        ("values of 512 KiB", MIB / 2, 260),
        ("values of 4 KiB", 4096, 2000),
    ] {
        let folder = folder_with(
            Scaffold::new().drives(DRIVES).drive_size((DRIVE_MIB * MIB) as u64).workers(WORKERS),
        )?;
        let config = folder.path().join("node.toml");
        std::fs::write(&config, format!("metrics = '127.0.0.1:0'\n{}", std::fs::read_to_string(&config)?))?;
        let filling = Server::start(folder.path())?;
        let (mut client, value) = (filling.client()?, vec![1; size]);
        (0..keys * DRIVES).try_for_each(|key| client.put(key.to_string(), &value).map(drop))?;
        drop(filling);

        let server = Server::start(folder.path())?;
        let mut client = server.client()?;
        let mut reads =
            || client.status().map(|status| status.drives().map(|drive| drive.reads).sum::<u64>());
        std::thread::sleep(Duration::from_secs(2));
        let (read_before, used_before, began) = (reads()?, server.cpu_time()?, Instant::now());
        std::thread::sleep(TIME);
        let (used, seconds) = (server.cpu_time()? - used_before, began.elapsed().as_secs_f64());
        println!(
            "{what:>24} {:14.0} {:12.2}",
            (reads()? - read_before) as f64 / seconds,
            100.0 * used.as_secs_f64() / seconds
        );
    }
    Ok(())
}
