//! The time from a crash to serving again, and the index's memory, against the number of keys.

use std::time::Instant;

use nvmerail::client::{Client, Operation};
use nvmerail::node::Scaffold;

use super::Outcome;
use super::server::{Server, folder_with};

const KEY_LEN: usize = 16;
const RESTARTS: usize = 5;

fn key(number: u64) -> String {
    format!("{number:0KEY_LEN$}")
}

fn store(client: &mut Client, numbers: std::ops::Range<u64>) -> Outcome {
    let mut buffers = client.buffers(client.max_in_flight(), 100)?;
    for number in numbers {
        let buffer = match buffers.pop() {
            Some(buffer) => buffer,
            None => {
                let done = client.wait().ok_or("nothing is in flight")?;
                done.result?;
                done.buffer.ok_or("a buffer was withheld")?
            }
        };
        client.submit(Operation::put(key(number).as_bytes(), buffer, 100));
    }
    Ok(std::iter::from_fn(|| client.wait()).try_for_each(|done| done.result.map(drop))?)
}

pub fn run(most: u64) -> Outcome {
    let folder =
        folder_with(Scaffold::new().drives(1).drive_size(most / 10 * 52_000).max_keys(most / 10 * 11))?;
    let mut server = Server::start(folder.path())?;
    let (mut stored, mut empty) = (0, 0);
    println!("recovery: one drive, keys of {KEY_LEN} B, {RESTARTS} restarts each");
    println!(
        "{:>9} {:>9} {:>9} {:>26} {:>20}",
        "keys", "median s", "worst s", "B per key beyond the key", "before the restarts"
    );
    for keys in [1, most / 10, most] {
        store(&mut server.client()?, stored..keys)?;
        stored = keys;
        let grown = server.resident_bytes()?;
        let mut seconds = Vec::new();
        for _ in 0..RESTARTS {
            let crashed = Instant::now();
            drop(server);
            server = Server::start(folder.path())?;
            server.client()?.get(key(keys - 1))?.ok_or("the last key is lost")?;
            seconds.push(crashed.elapsed().as_secs_f64());
        }
        if server.client()?.status()?.drives().map(|drive| drive.keys).sum::<u64>() != keys {
            return Err("keys are lost".into());
        }
        seconds.sort_by(f64::total_cmp);
        print!("{keys:9} {:9.3} {:9.3}", seconds[RESTARTS / 2], seconds[RESTARTS - 1]);
        if keys == 1 {
            empty = server.resident_bytes()?;
            println!();
        } else {
            let per_key = |resident: u64| (resident - empty) as f64 / keys as f64 - KEY_LEN as f64;
            println!(" {:26.1} {:20.1}", per_key(server.resident_bytes()?), per_key(grown));
        }
    }
    Ok(())
}
