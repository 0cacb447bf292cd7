//! How much of the free space 1 MiB values can use after long churn with mixed sizes.

use nvmerail::client::{Client, ErrorKind, Operation};
use nvmerail::node::Scaffold;

use super::server::{Server, folder_with};
use super::{MIB, Outcome, mixed_size};

const DRIVE: u64 = 1 << 30;
/// How many times the drive's size is written.
const TURNOVER: u64 = 30;
const FULL_PERCENT: u64 = 85;

fn free_bytes(client: &mut Client) -> Outcome<u64> {
    Ok(client.status()?.drives().map(|drive| drive.free_bytes).sum())
}

pub fn run() -> Outcome {
    let folder = folder_with(Scaffold::new().drives(1).drive_size(DRIVE).max_keys(65_536))?;
    let server = Server::start(folder.path())?;
    let (mut client, mut random) = (server.client()?, fastrand::Rng::with_seed(1));
    let (capacity, mut buffers) = (free_bytes(&mut client)?, client.buffers(8, 4 * MIB)?);
    let (mut live, mut written, mut next_key) = (Vec::new(), 0, 0u64);
    while written < TURNOVER * DRIVE {
        // Random values die, so that survivors of every age and size lie all over the drive.
        while free_bytes(&mut client)? < capacity * (100 - FULL_PERCENT) / 100 {
            for _ in 0..8 {
                let key: u64 = live.swap_remove(random.usize(..live.len()));
                client.submit(Operation::delete(&key.to_le_bytes()));
            }
            std::iter::from_fn(|| client.wait()).try_for_each(|done| done.result.map(drop))?;
        }
        for buffer in buffers.drain(..) {
            let size = mixed_size(&mut random);
            client.submit(Operation::put(&next_key.to_le_bytes(), buffer, size));
            live.push(next_key);
            (written, next_key) = (written + size as u64, next_key + 1);
        }
        while let Some(done) = client.wait() {
            done.result?;
            buffers.extend(done.buffer);
        }
    }

    let (free, value, mut stored) = (free_bytes(&mut client)?, vec![1; MIB], 0);
    loop {
        match client.put(format!("large/{stored}"), &value) {
            Err(error) if error.kind() == ErrorKind::Full => break,
            put => stored += put.map(|_| 1)?,
        }
    }
    let free = free as f64 / MIB as f64;
    println!(
        "churn: after {TURNOVER} GiB in {next_key} values on a 1 GiB drive kept {FULL_PERCENT}% full, \
         {stored} values of 1 MiB fit in {free:.1} MiB: {:.1}%",
        100.0 * f64::from(stored) / free
    );
    Ok(())
}
