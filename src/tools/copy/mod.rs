//! Copying a tree of files to keys, and keys to a tree. It is also how a store is backed up and restored.

mod download;
mod folder;
mod names;
mod pipeline;
mod upload;

use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde::Serialize;

use super::ToolError;
use crate::client::Client;
use crate::text::{Escaped, Size, count};

pub struct TreeCopy<'a> {
    client: &'a mut Client,
    prefix: Vec<u8>,
    directory: &'a Path,
    interrupted: &'a AtomicBool,
}

impl<'a> TreeCopy<'a> {
    /// A prefix that ends in a letter or a digit is taken as a folder's name, and gets a slash.
    pub fn new(
        client: &'a mut Client,
        prefix: &[u8],
        directory: &'a Path,
        interrupted: &'a AtomicBool,
    ) -> Self {
        let is_a_name = String::from_utf8_lossy(prefix).ends_with(char::is_alphanumeric);
        Self { client, prefix: [prefix, if is_a_name { b"/" } else { b"" }].concat(), directory, interrupted }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    prefix: String,
    copied: u64,
    bytes: u64,
    /// Keys that were deleted after the listing, or that a condition spared.
    skipped: u64,
    /// Those that an interruption, or an error that would repeat, kept from their turn.
    not_tried: u64,
    failures: Vec<String>,
}

impl Report {
    fn about(prefix: &[u8]) -> Self {
        Self { prefix: Escaped(prefix).to_string(), ..Self::default() }
    }

    pub fn outcome(&self) -> Result<(), ToolError> {
        let left = self.failures.len() as u64 + self.not_tried;
        match self.failures.first() {
            _ if left == 0 => Ok(()),
            None => Err(ToolError::Interrupted),
            Some(first) => Err(ToolError::Wrong(format!(
                "the copy lacks {}; the first failure: {first}",
                count(left, "value")
            ))),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "failed: {failure}"))?;
        write!(
            f,
            "copied {} under \"{}\", {} in all",
            count(self.copied, "value"),
            self.prefix,
            Size(self.bytes)
        )?;
        for (number, what) in
            [(self.skipped, "skipped"), (self.failures.len() as u64, "failed"), (self.not_tried, "not tried")]
        {
            if number > 0 {
                write!(f, "; {number} {what}")?;
            }
        }
        writeln!(f)
    }
}
