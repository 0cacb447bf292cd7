//! Load over a transport, through the client's pipelined interface.

use std::time::Instant;

use slab::Slab;

use super::Target;
use super::load::{Job, Load, Tally, Work, wrong_bytes};
use crate::client::{Client, Completion, ErrorKind, Operation};
use crate::limits::narrow;
use crate::stats::NodeStatus;
use crate::tools::ToolError;
use crate::wire::Op;

pub struct Remote {
    pub url: String,
    pub client: Client,
}

impl Target for Remote {
    fn name(&self) -> String {
        self.url.clone()
    }

    fn status(&mut self) -> Result<NodeStatus, ToolError> {
        Ok(self.client.status()?)
    }

    fn run(&mut self, job: &Job) -> Result<Tally, ToolError> {
        let (client, pattern, size) = (&mut self.client, &job.pattern, job.pattern.size());
        let depth = job.depth.min(client.max_in_flight().max(1));
        let mut buffers =
            client.buffers(if matches!(job.work, Work::Remove { .. }) { 0 } else { depth }, size)?;
        buffers.iter_mut().for_each(|buffer| pattern.fill(0, 0, buffer));
        let (mut load, mut tasks, mut name) =
            (Load::new(job.clone(), Instant::now()), Slab::new(), Vec::new());
        loop {
            while tasks.len() < depth
                && let Some(task) = load.next(Instant::now())
            {
                let name = pattern.name(task.key, &mut name);
                let operation = match (task.op, buffers.pop()) {
                    (Op::Delete, _) => Operation::delete(name),
                    (Op::Get, Some(buffer)) => Operation::get(name, buffer),
                    (_, Some(mut buffer)) => {
                        pattern.stamp(task.key, 0, &mut buffer);
                        Operation::put(name, buffer, size)
                    }
                    (_, None) => break,
                };
                client.submit(operation.tag(tasks.insert(task) as u64));
            }
            let Some(Completion { tag, buffer, result }) = client.wait() else { return Ok(load.tally) };
            let task = tasks.remove(narrow(tag));
            let is_right =
                |len| len == size && buffer.as_ref().is_some_and(|bytes| pattern.matches(task.key, 0, bytes));
            let outcome = match result {
                Ok(read) if task.op == Op::Get && !is_right(read.len) => {
                    Err(wrong_bytes(pattern.name(task.key, &mut name)))
                }
                Err(error) if task.op != Op::Delete || error.kind() != ErrorKind::NotFound => {
                    Err(error.to_string())
                }
                _ => Ok(()),
            };
            load.end(task, outcome, Instant::now());
            buffers.extend(buffer);
        }
    }
}
