//! Load over a transport, through the client's pipelined interface: a client for each thread.

use std::time::{Duration, Instant};

use slab::Slab;

use super::load::{Job, Load, OpError, Work};
use super::tally::{DataPath, Tally};
use super::{Setup, Target};
use crate::ToolError;
use nvmerail_client::{Client, Completion, ErrorKind, Operation, Options};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::wire::Op;
use nvmerail_sys::host::cpu;
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::topology::Topology;

const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub struct Remote {
    url: String,
    nics: Vec<String>,
    drivers: Vec<Driver>,
}

/// What one thread works with.
struct Driver {
    client: Client,
    /// The index in `Remote::nics` of each of its NICs.
    nics: Vec<usize>,
    /// Those near its NICs, so that its buffers are near them too.
    cpus: Vec<usize>,
}

impl Remote {
    /// The NICs are dealt out to the threads, so a worker gets one connection from each, unless
    /// there are more threads than NICs.
    pub fn connect(url: &str, options: &Options, nics: &[String], threads: usize) -> Result<Self, ToolError> {
        let interfaces = options.clone().nics(nics).interfaces()?;
        let driver = |thread: usize| {
            let own: Vec<_> = (0..nics.len()).filter(|nic| nic % threads == thread % nics.len()).collect();
            let client = Client::connect_with(url, options.clone().nics(own.iter().map(|&nic| &nics[nic])))?;
            let cpus = cpus_near(own.iter().map(|&nic| &interfaces[nic]));
            // With a shard or NIC missing, the result would be mistaken for that of the whole cluster.
            match client.connection_errors().into_iter().next() {
                Some(error) => {
                    Err(ToolError::Wrong(format!("a benchmark needs every shard and NIC: {error}")))
                }
                None => Ok(Driver { client, nics: own, cpus }),
            }
        };
        Ok(Self {
            url: url.to_owned(),
            nics: nics.to_vec(),
            drivers: (0..threads).map(driver).collect::<Result<_, _>>()?,
        })
    }
}

/// Empty if the machine does not say, or this process may use none of them.
fn cpus_near<'a>(nics: impl Iterator<Item = &'a Interface>) -> Vec<usize> {
    let topology = Topology::of_this_machine();
    let nodes: Vec<_> = nics.flat_map(|nic| nic.numa_nodes(&topology)).collect();
    let is_near = |&id: &usize| topology.cpu(id).numa_node.is_some_and(|node| nodes.contains(&node));
    cpu::allowed().unwrap_or_default().into_iter().filter(is_near).collect()
}

impl Target for Remote {
    fn setup(&mut self) -> Result<Setup, ToolError> {
        let client = &mut self.drivers[0].client;
        let cluster = (client.map().nodes().len() > 1).then(|| client.cluster_status()).transpose()?;
        if let Some(error) =
            cluster.iter().flat_map(|cluster| &cluster.nodes).find_map(|node| node.error.as_ref())
        {
            return Err(ToolError::Wrong(format!("a benchmark needs every shard: {error}")));
        }
        let (node, threads) = (client.status()?, Some(self.drivers.len()));
        Ok(Setup { target: self.url.clone(), threads, nics: self.nics.clone(), node, cluster })
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError> {
        let (threads, no_thread) =
            (self.drivers.len(), |cause| ToolError::Wrong(format!("cannot run a thread ({cause})")));
        std::thread::scope(|scope| {
            let mut running = Vec::new();
            for (index, driver) in self.drivers.iter_mut().enumerate() {
                let job = job.part(index, (job.depth + index) / threads, job.depth);
                let run = move || {
                    if !driver.cpus.is_empty() {
                        cpu::pin(&driver.cpus).map_err(no_thread)?;
                    }
                    driver.run(job)
                };
                running.push(std::thread::Builder::new().spawn_scoped(scope, run).map_err(no_thread)?);
            }
            let mut total = Tally::default();
            for thread in running {
                total.merge(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(total)
        })
    }
}

impl Driver {
    fn run(&mut self, job: Job) -> Result<Tally, ToolError> {
        let (client, pattern) = (&mut self.client, std::sync::Arc::clone(&job.pattern));
        let (size, depth) = (pattern.size(), job.depth.min(client.max_in_flight().max(1)));
        let mut buffers =
            client.buffers(if matches!(job.work, Work::Remove { .. }) { 0 } else { depth }, size)?;
        buffers.iter_mut().for_each(|buffer| pattern.fill(0, 0, buffer));
        let (began, idle_before) = (Instant::now(), client.idle);
        let (mut load, mut tasks, mut name) = (Load::new(job, began), Slab::new(), Vec::new());
        loop {
            while tasks.len() < depth
                && let Some(task) = load.next(Instant::now())
            {
                let name = pattern.name(task.key, &mut name);
                let operation = match (task.op, buffers.pop()) {
                    (Op::Delete, _) => Operation::delete(name),
                    (Op::Get, Some(buffer)) => Operation::get(name, buffer),
                    (Op::Probe, Some(buffer)) => Operation::probe(client.map().shard_of(name), buffer),
                    (_, Some(mut buffer)) => {
                        pattern.stamp(task.key, 0, &mut buffer);
                        Operation::put(name, buffer, size)
                    }
                    (_, None) => break,
                };
                client.submit(operation.tag(tasks.insert(task) as u64));
            }
            // Not all the way, so that an interruption is seen at the lowest rate too.
            let due =
                load.due().filter(|_| tasks.len() < depth).map(|due| due.min(Instant::now() + LONGEST_WAIT));
            let completion = match due {
                Some(due) => client.wait_until(due),
                None => client.wait(),
            };
            let Some(Completion { tag, buffer, result, shard, nic, .. }) = completion else {
                if due.is_some() {
                    continue;
                }
                let idle = (client.idle - idle_before).div_duration_f64(began.elapsed());
                return Ok(Tally { client_busy: (depth > 0).then_some(1.0 - idle), ..load.finish() });
            };
            let task = tasks.remove(narrow(tag));
            let is_right =
                |len| len == size && buffer.as_ref().is_some_and(|bytes| pattern.matches(task.key, 0, bytes));
            let outcome = match result {
                Ok(read) if task.op == Op::Get && !is_right(read.len) => {
                    Err(OpError::WrongBytes(pattern.name(task.key, &mut name).to_vec()))
                }
                Err(error) if task.op != Op::Delete || error.kind() != ErrorKind::NotFound => {
                    Err(OpError::Client(error))
                }
                _ => Ok(()),
            };
            load.end(task, DataPath { shard, nic: nic.map(|own| self.nics[own]) }, outcome, Instant::now());
            buffers.extend(buffer);
        }
    }
}
