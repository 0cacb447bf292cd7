//! Reading the files of tokens and passwords that a config names.

use std::path::PathBuf;

use super::Config;
use nvmerail_proto::config::{ConfigError, Token};

/// What they hold, in the order of [`Config::secret_files`].
pub type SecretFiles = [Option<Token>; 4];

impl Config {
    fn secret_files(&self) -> [(&'static str, &Option<PathBuf>); 4] {
        [
            ("token_file", &self.token_file),
            ("read_only_token_file", &self.read_only_token_file),
            ("redis.password_file", &self.redis.password_file),
            ("redis.read_only_password_file", &self.redis.read_only_password_file),
        ]
    }

    pub(super) fn validate_secret_files(&self) -> Result<(), ConfigError> {
        self.secret_files().as_chunks().0.iter().try_for_each(|[(full, full_file), (key, file)]| {
            match (full_file, file) {
                (None, Some(_)) => Err(ConfigError::setting(
                    key,
                    format!("needs `{full}` beside it, or anyone could write; set both"),
                )),
                _ => Ok(()),
            }
        })
    }

    /// Reads the tokens that `token_file` names.
    pub fn token(&self) -> Result<Option<Token>, ConfigError> {
        self.token_file.as_ref().map(Token::from_file).transpose()
    }

    /// No secret may stand in two of the files.
    #[doc(hidden)]
    pub fn read_secrets(&self) -> Result<SecretFiles, ConfigError> {
        let (files, mut all) = (self.secret_files(), [self.token()?, None, None, None]);
        for (place, (key, file)) in files.into_iter().enumerate().skip(1) {
            let own = match file {
                None => Ok(None),
                // The last read-only secret can be withdrawn.
                Some(path) if key.contains("read_only") => Token::from_file_unless_empty(path),
                Some(path) => Token::from_file(path).map(Some),
            };
            let own = own.map_err(|error| match error {
                ConfigError::Token { path, problem } => {
                    ConfigError::setting(key, format!("names {path:?}, which {problem}"))
                }
                other => other,
            })?;
            let has = |file: &Option<Token>, secret: &Token| {
                file.iter().flat_map(Token::each).any(|other| other.secret() == secret.secret())
            };
            let shares =
                |other: &Option<Token>| own.iter().flat_map(Token::each).any(|secret| has(other, &secret));
            if let Some(other) = all.iter().position(shares) {
                let problem = match other < 2 && place >= 2 {
                    true => "holds the token, which would then cross the wire in clear".to_owned(),
                    false => format!("shares a secret with `{}`, so its clients could write", files[other].0),
                };
                return Err(ConfigError::setting(key, format!("{problem}; give it a secret of its own")));
            }
            all[place] = own;
        }
        Ok(all)
    }
}
