//! The secrets that a node and its clients share.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::ConfigError;
use super::file::decode;
use crate::os_error::reading;

const MAX_FILE: usize = 4096;
const FIX: &str = "it should hold one secret on each line, such as the output of `openssl rand -hex 32`";

/// A shared secret, or those of a file. It never crosses the wire, and `Debug` does not show it.
#[derive(Clone)]
pub struct Token {
    /// At least one.
    secrets: Vec<Vec<u8>>,
    file: Option<PathBuf>,
}

impl Token {
    /// Takes the secret itself.
    pub fn new(secret: impl Into<Vec<u8>>) -> Self {
        Self { secrets: vec![secret.into()], file: None }
    }

    /// Reads a token file, which has one token on each line. White space around them is ignored.
    ///
    /// A client tries them in order. It reads the file again for each connection, so it follows a rotation by itself.
    /// While the file is unusable, it goes by what this call has read.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let empty = || ConfigError::Token { path: path.to_owned(), problem: format!("is empty; {FIX}") };
        Self::from_file_unless_empty(path)?.ok_or_else(empty)
    }

    #[doc(hidden)]
    pub fn from_file_unless_empty(path: &Path) -> Result<Option<Self>, ConfigError> {
        let unusable = |problem: String| ConfigError::Token { path: path.to_owned(), problem };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| unusable(format!("cannot be read {}", reading(&cause, FIX))))?;
        if bytes.len() > MAX_FILE {
            return Err(unusable(format!("is longer than {MAX_FILE} bytes; {FIX}")));
        }
        let text = decode(bytes.clone());
        let mut secrets = match &text {
            Some(text) => Vec::from_iter(text.split(['\n', '\r']).map(|line| line.trim_ascii().into())),
            // Random bytes have no lines.
            None => vec![bytes.trim_ascii().to_vec()],
        };
        secrets.retain(|secret| !secret.is_empty());
        // Anyone could guess such a line, and would be let in.
        let is_no_secret =
            |line: &Vec<u8>| line.starts_with(b"#") || (line.contains(&0) && secrets.len() > 1);
        if text.is_some() && secrets.iter().any(is_no_secret) {
            return Err(unusable(format!(
                "has a line that starts with # or is not UTF-8 text; {FIX}, and no comments"
            )));
        }
        // A pipe can be read only once.
        let file = std::path::absolute(path).ok().filter(|path| path.is_file());
        Ok((!secrets.is_empty()).then_some(Self { secrets, file }))
    }

    /// Each secret by itself.
    #[doc(hidden)]
    pub fn each(&self) -> impl Iterator<Item = Self> {
        self.secrets.iter().cloned().map(Self::new)
    }

    /// With what its file holds now.
    #[doc(hidden)]
    pub fn renewed(&self) -> Self {
        self.file.as_ref().and_then(|path| Self::from_file(path).ok()).unwrap_or_else(|| self.clone())
    }

    /// The first.
    #[doc(hidden)]
    pub fn secret(&self) -> &[u8] {
        &self.secrets[0]
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
