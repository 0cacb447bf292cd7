//! The commands between a MULTI and its EXEC. Only what can be atomic is taken: reads alone, or one write of one key.

use std::collections::VecDeque;

use super::Refusal;
use super::arguments::Arguments;
use super::catalogue::Local;
use super::plan::{OnKeys, Plan};
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::Request;

const MAX_MEMORY: usize = 32 << 20;

#[derive(Default)]
pub struct Transaction {
    commands: VecDeque<(Arguments, Plan)>,
    arguments_memory: usize,
    has_write: bool,
    is_aborted: bool,
}

pub fn not_atomic() -> Refusal {
    Refusal::new(
        "ERR a transaction holds only reads of keys, or one write of one key, since nothing else would be atomic; use a plain pipeline",
    )
}

impl Transaction {
    /// Its EXEC will fail.
    pub fn aborted() -> Self {
        Self { is_aborted: true, ..Self::default() }
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn memory(&self) -> usize {
        self.arguments_memory + self.commands.capacity() * size_of::<(Arguments, Plan)>()
    }

    pub fn add(&mut self, arguments: Arguments, plan: Plan) -> Result<(), Refusal> {
        let writes = match &plan {
            _ if self.is_aborted => return Ok(()),
            Plan::OnKeys(OnKeys { spec, keys, .. }) if !spec.writes() || keys.len() == 1 => spec.writes(),
            Plan::Take => true,
            Plan::Refuse(_) | Plan::Local(Local::Ping | Local::Echo | Local::Time) => false,
            _ => return Err(not_atomic()),
        };
        if self.has_write || (writes && self.len() > 0) {
            return Err(not_atomic());
        } else if self.memory() > MAX_MEMORY {
            return Err(Refusal(format!(
                "ERR a transaction may take {} of memory; split it",
                Size::of(MAX_MEMORY)
            )));
        }
        (self.has_write, self.arguments_memory) = (writes, self.arguments_memory + arguments.memory());
        self.commands.push_back((arguments, plan));
        Ok(())
    }

    /// None if it is a write.
    pub fn reads(&self) -> impl Iterator<Item = Request<'_>> {
        let on_keys = self.commands.iter().filter_map(|(arguments, plan)| match plan {
            Plan::OnKeys(own) if !self.has_write => Some(own.requests(arguments)),
            _ => None,
        });
        on_keys.flatten()
    }

    /// Once its reads are in a snapshot.
    pub fn next_command(&mut self) -> Option<(Arguments, Plan)> {
        let (arguments, mut plan) = self.commands.pop_front()?;
        if let Plan::OnKeys(own) = &mut plan {
            own.is_in_snapshot = !self.has_write;
        }
        Some((arguments, plan))
    }
}
