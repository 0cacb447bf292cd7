//! The secret that a node and its clients share.

use std::fmt;
use std::io::Read;
use std::path::Path;

use super::ConfigError;
use crate::os_error::reading;

const MAX_TOKEN: usize = 4096;

/// A shared secret. It never crosses the wire, and `Debug` does not show it.
#[derive(Clone)]
pub struct Token(Vec<u8>);

impl Token {
    /// Takes the secret itself.
    pub fn new(secret: impl Into<Vec<u8>>) -> Self {
        Self(secret.into())
    }

    /// Reads a token file. A byte order mark and white space around the token are ignored.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let unusable = |problem: String| ConfigError::Token { path: path.to_owned(), problem };
        let fix = "it should hold one secret, such as the output of `openssl rand -hex 32`";
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_TOKEN as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| unusable(format!("cannot be read {}", reading(&cause, fix))))?;
        if bytes.len() > MAX_TOKEN {
            return Err(unusable(format!("is longer than {MAX_TOKEN} bytes; {fix}")));
        }
        match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            [] => Err(unusable(format!("is empty; {fix}"))),
            secret => Ok(Self::new(secret)),
        }
    }

    #[doc(hidden)]
    pub fn secret(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
