//! A Redis client, and the commands about its connection: who the client is, and what it speaks.

use std::net::SocketAddr;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::arguments::Arguments;
use super::output::Output;
use super::parser::integer;
use super::{Host, REDIS_VERSION, Refusal, cluster, is, quote};
use crate::secrets::Secret;
use crate::{ClientInfo, Sink};
use nvmerail_proto::config::{Scheme, Token};

const MAX_LABEL: usize = 1024;
const WRONG_PASSWORD: &str = "WRONGPASS invalid username-password pair or user is disabled.";

pub struct Client {
    /// Its own end of the connection, and ours.
    pub remote: SocketAddr,
    pub local: SocketAddr,
    secret: Option<Arc<Secret>>,
    pub wrong_passwords: u8,
    pub info: Arc<ClientInfo>,
}

impl Client {
    pub fn new(remote: SocketAddr, local: SocketAddr, host: &Host) -> Self {
        let (secret, info) =
            (host.settings.passwords.find(|own| own.is_none()), ClientInfo::new(Scheme::Redis, Some(remote)));
        Self { remote, local, secret, wrong_passwords: 0, info }
    }

    pub fn is_authenticated(&self) -> bool {
        self.secret.is_some()
    }

    pub fn check_access(&self, writes: bool) -> Result<(), Refusal> {
        Err(Refusal::new(match &self.secret {
            None => "NOAUTH Authentication required.",
            Some(secret) if secret.is_withdrawn() => {
                "NOAUTH the node no longer takes this connection's password; send a current one"
            }
            Some(secret) if secret.is_read_only && writes => {
                "NOPERM this password may only read; use one from the node's `redis.password_file`"
            }
            Some(_) => return Ok(()),
        }))
    }

    fn log_in(&mut self, user: &[u8], password: &[u8], host: &Host) -> Result<(), Refusal> {
        // Hashes, so that the time of the comparison says nothing about the password.
        let (passwords, given) = (&host.settings.passwords, Sha256::digest(password));
        let is_it = |own: Option<&Token>| own.is_none_or(|own| Sha256::digest(own.secret()) == given);
        let Some(secret) = passwords.find(is_it).filter(|_| user == b"default") else {
            self.wrong_passwords = self.wrong_passwords.saturating_add((passwords.count() > 0).into());
            return Err(Refusal::new(WRONG_PASSWORD));
        };
        (self.secret, self.wrong_passwords) = (Some(secret), 0);
        Ok(())
    }

    pub fn auth(&mut self, arguments: &Arguments, host: &Host, output: &mut Output) -> Result<(), Refusal> {
        match arguments.count() {
            // Clients know this error by its words.
            2 if host.settings.passwords.count() == 0 => Err(Refusal::new(
                "ERR AUTH <password> called without any password configured for the default user. Are you sure \
                 your configuration is correct?",
            )),
            2 => self.log_in(b"default", &arguments[1], host),
            3 => self.log_in(&arguments[1], &arguments[2], host),
            _ => Err(Refusal::syntax()),
        }
        .map(|()| output.simple("OK"))
    }

    pub fn hello(&mut self, arguments: &Arguments, host: &Host, output: &mut Output) -> Result<(), Refusal> {
        let is_resp3 = match arguments.from(1).next().map(integer) {
            None => output.is_resp3,
            Some(Ok(version @ (2 | 3))) => version == 3,
            Some(Ok(_)) => return Err(Refusal::new("NOPROTO unsupported protocol version")),
            Some(Err(_)) => {
                return Err(Refusal::new("ERR Protocol version is not an integer or out of range"));
            }
        };
        let (mut options, mut login, mut name) = (arguments.from(2), None, None);
        while let Some(option) = options.next() {
            match options.len() {
                2.. if is(option, "auth") => login = options.next().zip(options.next()),
                1.. if is(option, "setname") => name = options.next().map(label).transpose()?,
                _ => return Err(Refusal(format!("ERR Syntax error in HELLO option '{}'", quote(option)))),
            }
        }
        login.map_or(Ok(()), |(user, password)| self.log_in(user, password, host))?;
        if self.check_access(false).is_err() {
            return Err(Refusal::new(
                "NOAUTH HELLO needs the password; send AUTH first, or HELLO 3 AUTH default PASSWORD",
            ));
        }
        name.into_iter().for_each(|name| self.info.labels.lock()[0] = name);
        output.is_resp3 = is_resp3;
        output.map(7);
        output.bulk("server").bulk("nvmerail").bulk("version").bulk(REDIS_VERSION);
        output.bulk("proto").integer(2 + u8::from(is_resp3));
        output.bulk("id").integer(self.info.id);
        output.bulk("mode").bulk(cluster::mode(host)).bulk("role").bulk("master");
        output.bulk("modules").array(0);
        Ok(())
    }

    pub fn client(&self, arguments: &Arguments, sink: &dyn Sink, output: &mut Output) -> Result<(), Refusal> {
        match (&arguments[1].to_ascii_lowercase()[..], arguments.count()) {
            (b"id", 2) => output.integer(self.info.id),
            (b"getname", 2) if self.info.name().is_empty() => output.null(),
            (b"getname", 2) => _ = output.bulk(self.info.name()),
            (b"setname", 3) => {
                self.info.labels.lock()[0] = label(&arguments[2])?;
                output.simple("OK");
            }
            (b"setinfo", 4) => {
                let field = ["lib-name", "lib-ver"].iter().position(|field| is(&arguments[2], field));
                self.info.labels.lock()[1 + field.ok_or_else(Refusal::syntax)?] = label(&arguments[3])?;
                output.simple("OK");
            }
            (b"info", 2) => {
                let protocol = 2 + u8::from(output.is_resp3);
                output.document(&format!("{} laddr={} resp={protocol}\n", describe(&self.info), self.local));
            }
            (b"list", 2) => {
                output.document(&String::from_iter(sink.clients().iter().map(|info| describe(info) + "\n")))
            }
            (b"list", _) => {
                return Err(Refusal::new("ERR CLIENT LIST takes no filter here; ask for the whole list"));
            }
            _ => return Err(Refusal::subcommand("CLIENT", &arguments[1])),
        }
        Ok(())
    }
}

fn describe(info: &ClientInfo) -> String {
    let ClientInfo { id, transport, address, opened_at, labels, requests, sent_bytes, received_bytes } = info;
    let (address, age) =
        (address.map_or_else(String::new, |own| own.to_string()), opened_at.elapsed().as_secs());
    let ([requests, sent, received], [name, library, version]) =
        ([requests, sent_bytes, received_bytes].map(|counter| counter.get()), &*labels.lock());
    format!(
        "id={id} addr={address} name={name} age={age} db=0 user=default lib-name={library} lib-ver={version} \
         transport={transport} requests={requests} sent-bytes={sent} received-bytes={received}"
    )
}

fn label(word: &[u8]) -> Result<String, Refusal> {
    if word.len() > MAX_LABEL {
        return Err(Refusal(format!("ERR a name has at most {MAX_LABEL} bytes; shorten it")));
    }
    if !word.iter().all(u8::is_ascii_graphic) {
        return Err(Refusal::new("ERR Client names cannot contain spaces, newlines or special characters."));
    }
    Ok(String::from_utf8_lossy(word).into_owned())
}
