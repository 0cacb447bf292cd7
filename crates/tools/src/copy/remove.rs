//! `rm` of many keys, with many in flight.

use std::fmt;

use serde::Serialize;

use super::{hint_at_literal, nothing_under, prefix_of};
use crate::ToolError;
use nvmerail_client::{Client, Condition, Error, ErrorKind, MAX_PLAIN_FILE, Operation, Stat};
use nvmerail_proto::text::{Escaped, Size, count, one_line};

const KEYS_AT_ONCE: usize = 8192;

#[derive(Default, Serialize)]
pub struct Removal {
    removed: u64,
    bytes: u64,
    /// Keys that start with the prefix as it was typed, but not with its added slash.
    outside: u64,
    /// The named keys that had no value.
    missing: Vec<String>,
    failures: Vec<String>,
}

impl Removal {
    pub fn of_keys(client: &mut Client, keys: &[&[u8]]) -> Self {
        let mut removal = Self::default();
        let found = client.call_all(keys.iter().map(|key| Operation::stat(key)));
        let sized = keys
            .iter()
            .zip(found)
            .map(|(key, done)| (key.to_vec(), done.result.map_or(0, |found| found.size)));
        removal.missing = removal.remove(client, sized.collect());
        removal
    }

    /// It stops early after a failure, since the rest would most likely fail too.
    pub fn under(client: &mut Client, typed: (&[u8], bool)) -> Result<Self, ToolError> {
        let (mut removal, prefix, mut next, mut listed) =
            (Self::default(), prefix_of(typed), Some(0), Vec::new());
        while let Some(cursor) = next.filter(|_| removal.failures.is_empty()) {
            let page = client.list_page(typed.0, cursor, usize::MAX)?;
            let (inside, outside): (Vec<_>, _) =
                page.entries.into_iter().partition(|entry| entry.key.starts_with(&prefix));
            (removal.outside, next) = (removal.outside + outside.len() as u64, page.next);
            listed.extend(inside.into_iter().map(|entry| (entry.key, entry.size)));
            if listed.len() >= KEYS_AT_ONCE || next.is_none() {
                removal.remove(client, std::mem::take(&mut listed));
            }
        }
        if removal.removed == 0 && removal.failures.is_empty() && !prefix.is_empty() {
            return Err(nothing_under(&prefix, removal.outside).into());
        }
        Ok(removal)
    }

    /// Takes keys with their sizes, and returns those that had no value.
    fn remove(&mut self, client: &mut Client, keys: Vec<(Vec<u8>, u64)>) -> Vec<String> {
        let (plain, large): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|&(_, size)| size <= MAX_PLAIN_FILE as u64);
        let deleted = client.call_all(plain.iter().map(|(key, _)| Operation::delete(key)));
        let mut results = Vec::from_iter(deleted.into_iter().map(|done| done.result.map(Stat::from)));
        results.extend(
            large
                .iter()
                .map(|(key, _)| client.remove(key, Condition::Always)?.ok_or_else(|| Error::not_found(key))),
        );
        let mut missing = Vec::new();
        for ((key, _), result) in plain.iter().chain(&large).zip(results) {
            match result {
                Ok(stat) => (self.removed, self.bytes) = (self.removed + 1, self.bytes + stat.size),
                Err(error) if error.kind() == ErrorKind::NotFound => missing.push(Escaped(key).to_string()),
                Err(error) => self.failures.push(one_line(&format!("key \"{}\": {error}", Escaped(key)))),
            }
        }
        missing
    }

    pub fn outcome(&self) -> Result<(), ToolError> {
        match (self.failures.first(), &self.missing[..]) {
            (Some(first), _) => Err(ToolError::Wrong(format!(
                "some keys are left; remove the cause and run it again. The first failure: {first}"
            ))),
            (_, []) => Ok(()),
            (_, missing) => {
                Err(Error::new(ErrorKind::NotFound, format!("no such key \"{}\"", missing.join("\", \"")))
                    .into())
            }
        }
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "removed {}, {} in all", count(self.removed, "key"), Size(self.bytes))?;
        hint_at_literal(self.outside).iter().try_for_each(|hint| write!(f, "; {hint}"))?;
        writeln!(f)
    }
}
