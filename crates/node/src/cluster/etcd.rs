//! One cluster's map in etcd, through its JSON gateway. Every call blocks, for a bounded time.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use ureq::tls::{ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::{ClusterError, ClusterState, refuse};
use crate::config::ClusterConfig;
use nvmerail_proto::config::{ConfigError, Token};
use nvmerail_proto::os_error::reading;
use nvmerail_proto::text::one_line;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The gRPC status of a call whose token etcd no longer knows.
const UNAUTHENTICATED: u64 = 16;

/// When etcd last changed the map. That of a map which does not exist is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision(pub u64);

pub struct Etcd {
    agent: ureq::Agent,
    /// The first is the one that last answered.
    endpoints: Vec<String>,
    name: String,
    key: String,
    login: Option<Value>,
    token: Option<String>,
}

fn read_pem<T>(
    key: &'static str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Option<T>,
) -> Result<T, ConfigError> {
    let unusable = |why: String| ConfigError::setting(key, format!("names {path:?}, which {why}"));
    let bytes = std::fs::read(path)
        .map_err(|cause| unusable(format!("cannot be read {}", reading(&cause, "check the path"))))?;
    parse(&bytes).ok_or_else(|| unusable("does not hold what it should in PEM; check the path".to_owned()))
}

fn tls_config(config: &ClusterConfig) -> Result<TlsConfig, ConfigError> {
    let certificates = |bytes: &[u8]| {
        let certificate = |item| if let Ok(PemItem::Certificate(found)) = item { Some(found) } else { None };
        Some(Vec::from_iter(parse_pem(bytes).filter_map(certificate))).filter(|all| !all.is_empty())
    };
    let mut tls = TlsConfig::builder();
    if let Some(path) = &config.ca_file {
        tls = tls.root_certs(RootCerts::new_with_certs(&read_pem("cluster.ca_file", path, certificates)?));
    }
    if let (Some(chain), Some(key)) = (&config.cert_file, &config.key_file) {
        let key = read_pem("cluster.key_file", key, |bytes| PrivateKey::from_pem(bytes).ok())?;
        tls = tls.client_cert(Some(ClientCert::new_with_certs(
            &read_pem("cluster.cert_file", chain, certificates)?,
            key,
        )));
    }
    Ok(tls.build())
}

/// The gateway writes numbers of 64 bits as text, and leaves out those that are 0.
fn revision_in(field: &Value) -> Revision {
    Revision(field.as_str().and_then(|text| text.parse().ok()).unwrap_or(0))
}

impl Etcd {
    /// It connects only when it is first used.
    pub fn new(config: &ClusterConfig) -> Result<Self, ConfigError> {
        config.check_etcd()?;
        let password = match config.password_file.as_ref().map(Token::from_file) {
            Some(Err(ConfigError::Token { path, problem })) => {
                return Err(ConfigError::setting(
                    "cluster.password_file",
                    format!("names {path:?}, which {problem}"),
                ));
            }
            read => read.transpose()?,
        };
        let agent = ureq::Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            // A proxy in the environment is meant for the web.
            .proxy(None)
            .tls_config(tls_config(config)?);
        Ok(Self {
            agent: agent.build().into(),
            endpoints: config.etcd.iter().map(|url| url.trim_end_matches('/').to_owned()).collect(),
            name: config.name.clone(),
            key: BASE64_STANDARD.encode(format!("/nvmerail/{}/map", config.name)),
            login: password.map(|password| json!({ "name": config.user, "password": String::from_utf8_lossy(password.secret()) })),
            token: None,
        })
    }

    /// An error comes with etcd's status, if it gave one.
    fn post(&self, path: &str, body: &Value) -> Result<Value, (Option<u64>, String)> {
        let mut request = self.agent.post(format!("{}/v3/{path}", self.endpoints[0]));
        if let Some(token) = &self.token {
            request = request.header("Authorization", token);
        }
        let said = request.send(body.to_string()).and_then(|mut response| response.body_mut().read_to_vec());
        let said = said.map_err(|cause| (None, cause.to_string()))?;
        match serde_json::from_slice::<Value>(&said) {
            Ok(answer) if answer["header"].is_object() => Ok(answer),
            Ok(answer) if answer["message"].is_string() => {
                Err((answer["code"].as_u64(), one_line(answer["message"].as_str().unwrap_or_default())))
            }
            _ => {
                let start = String::from_utf8_lossy(&said[..said.len().min(100)]);
                Err((
                    None,
                    format!("it does not answer as etcd 3.4 or later does: {}", one_line(start.trim())),
                ))
            }
        }
    }

    fn call_first(&mut self, path: &str, body: &Value) -> Result<Value, String> {
        if self.login.is_none() || self.token.is_some() {
            match self.post(path, body) {
                Err((Some(UNAUTHENTICATED), _)) if self.login.is_some() => {}
                Err((_, cause)) => {
                    // It may be too old for a reason that has another status.
                    self.token = None;
                    return Err(cause);
                }
                Ok(answer) => return Ok(answer),
            }
        }
        self.token = None;
        let granted = self
            .post("auth/authenticate", self.login.as_ref().unwrap_or_default())
            .map_err(|(_, cause)| cause)?;
        self.token = granted["token"].as_str().map(str::to_owned);
        self.post(path, body).map_err(|(_, cause)| cause)
    }

    /// Tries that many endpoints, and leaves each that fails for last.
    fn call(&mut self, path: &str, body: &Value, tries: usize) -> Result<Value, ClusterError> {
        let mut failures = Vec::new();
        while failures.len() < tries {
            match self.call_first(path, body) {
                Ok(answer) => return Ok(answer),
                Err(cause) => failures.push(format!("{} ({cause})", self.endpoints[0])),
            }
            self.endpoints.rotate_left(1);
        }
        failures.sort();
        let failures = failures.join(", nor at ");
        Err(ClusterError::Unreachable(format!(
            "cannot use etcd at {failures}; check that it runs, and the URL and credentials"
        )))
    }

    fn range(&mut self, keys_only: bool) -> Result<Value, ClusterError> {
        let mut answer =
            self.call("kv/range", &json!({ "key": self.key, "keys_only": keys_only }), self.endpoints.len())?;
        answer.pointer_mut("/kvs/0").map(Value::take).ok_or_else(|| ClusterError::NoMap(self.name.clone()))
    }

    pub fn revision(&mut self) -> Result<Revision, ClusterError> {
        Ok(revision_in(&self.range(true)?["mod_revision"]))
    }

    pub fn read(&mut self) -> Result<(ClusterState, Revision), ClusterError> {
        let found = self.range(false)?;
        let bytes = BASE64_STANDARD.decode(found["value"].as_str().unwrap_or_default()).unwrap_or_default();
        Ok((ClusterState::decode(&bytes)?, revision_in(&found["mod_revision"])))
    }

    /// Returns `None` if the map is no longer that of `expected`. It is never sent twice.
    pub fn swap(
        &mut self,
        expected: Revision,
        next: &ClusterState,
    ) -> Result<Option<Revision>, ClusterError> {
        let is_unchanged =
            json!({ "key": self.key, "target": "MOD", "mod_revision": expected.0.to_string() });
        let put =
            json!({ "request_put": { "key": self.key, "value": BASE64_STANDARD.encode(next.encode()) } });
        let answer = self.call("kv/txn", &json!({ "compare": [is_unchanged], "success": [put] }), 1)?;
        Ok((answer["succeeded"] == true).then(|| revision_in(&answer["header"]["revision"])))
    }

    /// Makes a change to the newest map, and returns the result. One that changes nothing writes nothing.
    pub fn update(
        &mut self,
        mut change: impl FnMut(&mut ClusterState) -> Result<(), ClusterError>,
    ) -> Result<ClusterState, ClusterError> {
        for _ in 0..100 {
            let (state, revision) = self.read()?;
            let next = state.changed(&mut change)?;
            if !next.differs_from(&state) {
                return Ok(state);
            }
            if self.swap(revision, &next)?.is_some() {
                return Ok(next);
            }
        }
        refuse("the cluster's map keeps changing, so nothing was changed; try again")
    }
}
