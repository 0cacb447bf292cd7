//! The secrets that a running node takes, and reading their files again.

use std::time::SystemTime;

use parking_lot::Mutex;

use crate::config::Config;
use nvmerail_proto::config::ConfigError;
use nvmerail_proto::limits::narrow;
use nvmerail_proto::stats::SecretsStatus;
use nvmerail_server::Secrets;

pub(super) struct NodeSecrets {
    config: Config,
    pub tokens: Secrets,
    pub passwords: Secrets,
    pub status: Mutex<SecretsStatus>,
}

impl NodeSecrets {
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        let (tokens, passwords, status) = Default::default();
        let secrets = Self { config: config.clone(), tokens, passwords, status };
        secrets.reload().map(|()| secrets)
    }

    /// If any file is unusable, nothing changes.
    pub fn reload(&self) -> Result<(), ConfigError> {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let outcome =
            self.config.read_secrets().map(|[tokens, reading_tokens, passwords, reading_passwords]| {
                tokens.inspect(|full| self.tokens.replace(full, reading_tokens.as_ref()));
                passwords.inspect(|full| self.passwords.replace(full, reading_passwords.as_ref()));
            });
        let status = &mut *self.status.lock();
        (status.tokens, status.passwords) = (self.tokens.count(), self.passwords.count());
        (status.read_at_ms, status.error) =
            (narrow(began.as_millis()), outcome.as_ref().err().map(ToString::to_string));
        outcome
    }
}
