//! A long mixed load that compares every byte, and watches the node's memory and descriptors.

use std::time::{Duration, Instant};

use nvmerail::client::{Buffer, Client, ErrorKind, Operation};
use nvmerail::node::Scaffold;

use super::server::{Server, folder_with};
use super::{MIB, Outcome, mixed_size};

const KEYS: usize = 2000;
const DEPTH: usize = 16;
/// Each client lasts this long, so that connections come and go as well.
const CLIENT_LIFE: Duration = Duration::from_secs(2);

/// A value is this range of the random bytes.
type Held = Option<std::ops::Range<usize>>;

enum Task {
    Put(Held),
    Delete,
    /// With what it must return.
    Get(Held),
}

struct Load {
    bytes: Vec<u8>,
    random: fastrand::Rng,
    held: Vec<Held>,
    tasks: Vec<Option<Task>>,
    buffers: Vec<Buffer>,
    operations: u64,
    compared_bytes: u64,
}

impl Load {
    fn submit(&mut self, client: &mut Client) -> Outcome {
        let mut keys = std::iter::repeat_with(|| self.random.usize(..KEYS));
        let key = keys.find(|&key| self.tasks[key].is_none()).ok_or("no free key")?;
        let (name, held) = (key.to_le_bytes(), self.held[key].clone());
        let mut buffer = || self.buffers.pop().ok_or("a buffer was withheld");
        let (operation, task) = match self.random.u8(..10) {
            0 => (Operation::delete(&name), Task::Delete),
            1..4 => {
                let (start, size, mut buffer) =
                    (self.random.usize(..MIB), mixed_size(&mut self.random), buffer()?);
                buffer[..size].copy_from_slice(&self.bytes[start..][..size]);
                (Operation::put(&name, buffer, size), Task::Put(Some(start..start + size)))
            }
            4..6 => {
                let offset = self.random.usize(..=held.as_ref().map_or(0, ExactSizeIterator::len));
                let length = mixed_size(&mut self.random);
                let part =
                    held.map(|whole| whole.start + offset..whole.end.min(whole.start + offset + length));
                (Operation::get_range(&name, offset as u64, length as u64, buffer()?), Task::Get(part))
            }
            _ => (Operation::get(&name, buffer()?), Task::Get(held)),
        };
        self.tasks[key] = Some(task);
        client.submit(operation.tag(key as u64));
        Ok(())
    }

    fn run(&mut self, mut client: Client) -> Outcome {
        let until = Instant::now() + CLIENT_LIFE;
        (0..DEPTH).try_for_each(|_| self.submit(&mut client))?;
        while let Some(done) = client.wait() {
            let key = usize::try_from(done.tag)?;
            let len = match done.result {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                other => Some(other?.len),
            };
            let is_right = match self.tasks[key].take().ok_or("a completion came twice")? {
                Task::Put(held) => {
                    self.held[key] = held;
                    len.is_some()
                }
                Task::Delete => self.held[key].take().is_some() == len.is_some(),
                Task::Get(expected) => {
                    let found = len.zip(done.buffer.as_ref()).map(|(len, buffer)| &buffer[..len]);
                    self.compared_bytes += len.unwrap_or(0) as u64;
                    found == expected.map(|range| &self.bytes[range])
                }
            };
            if !is_right {
                return Err(format!("key {key} gave a wrong answer").into());
            }
            self.operations += 1;
            self.buffers.extend(done.buffer);
            if Instant::now() < until {
                self.submit(&mut client)?;
            }
        }
        if client.list("").count() != self.held.iter().flatten().count() {
            return Err("a listing has the wrong number of keys".into());
        }
        Ok(())
    }
}

pub fn run(minutes: u64) -> Outcome {
    let folder = folder_with(Scaffold::new().workers(2).max_keys(4096))?;
    let server = Server::start(folder.path())?;
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(1), vec![0; 5 * MIB]);
    random.fill(&mut bytes);
    let (held, tasks) = (vec![None; KEYS], std::iter::repeat_with(|| None).take(KEYS).collect());
    let buffers = server.client()?.buffers(DEPTH, 4 * MIB)?;
    let mut load = Load { bytes, random, held, tasks, buffers, operations: 0, compared_bytes: 0 };
    println!("soak: minute  operations  GiB compared  checkpoints  resident KiB  descriptors");
    let started = Instant::now();
    for minute in 1..=minutes {
        while started.elapsed().as_secs() < 60 * minute {
            load.run(server.client()?)?;
        }
        let checkpoints: u64 = server.client()?.status()?.drives().map(|drive| drive.checkpoints).sum();
        // For the node to see the last connections close.
        std::thread::sleep(Duration::from_millis(500));
        let (operations, compared) = (load.operations, load.compared_bytes >> 30);
        let (resident, descriptors) = (server.resident_bytes()? >> 10, server.descriptors()?);
        println!("{minute:12} {operations:11} {compared:13} {checkpoints:12} {resident:13} {descriptors:12}");
    }
    Ok(())
}
