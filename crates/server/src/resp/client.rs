//! A Redis client, and the commands about its connection: who the client is, and what it speaks.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use sha2::{Digest, Sha256};

use super::arguments::Arguments;
use super::output::Output;
use super::parser::integer;
use super::{Host, REDIS_VERSION, Refusal, cluster, is, quote};

const MAX_LABEL: usize = 1024;
const WRONG_PASSWORD: &str = "WRONGPASS invalid username-password pair or user is disabled.";

pub struct Client {
    /// Its own end of the connection, and ours.
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub is_authenticated: bool,
    pub wrong_passwords: u8,
    pub id: u64,
    name: String,
    library: [String; 2],
}

impl Client {
    pub fn new(remote: SocketAddr, local: SocketAddr, host: &Host) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            remote,
            local,
            is_authenticated: host.password.is_none(),
            wrong_passwords: 0,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            name: String::new(),
            library: Default::default(),
        }
    }

    fn log_in(&mut self, user: &[u8], password: &[u8], host: &Host) -> Result<(), Refusal> {
        // Hashes, so that the time of the comparison says nothing about the password.
        let is_right =
            host.password.as_ref().is_none_or(|own| Sha256::digest(own.secret()) == Sha256::digest(password));
        if !is_right || user != b"default" {
            self.wrong_passwords = self.wrong_passwords.saturating_add(host.password.is_some().into());
            return Err(Refusal::new(WRONG_PASSWORD));
        }
        (self.is_authenticated, self.wrong_passwords) = (true, 0);
        Ok(())
    }

    pub fn auth(&mut self, arguments: &Arguments, host: &Host, output: &mut Output) -> Result<(), Refusal> {
        match arguments.count() {
            // Clients know this error by its words.
            2 if host.password.is_none() => Err(Refusal::new(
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
        if !self.is_authenticated {
            return Err(Refusal::new(
                "NOAUTH HELLO needs the password; send AUTH first, or HELLO 3 AUTH default PASSWORD",
            ));
        }
        name.into_iter().for_each(|name| self.name = name);
        output.is_resp3 = is_resp3;
        output.map(7);
        output.bulk("server").bulk("nvmerail").bulk("version").bulk(REDIS_VERSION);
        output.bulk("proto").integer(2 + u8::from(is_resp3));
        output.bulk("id").integer(self.id);
        output.bulk("mode").bulk(cluster::mode(host)).bulk("role").bulk("master");
        output.bulk("modules").array(0);
        Ok(())
    }

    pub fn client(&mut self, arguments: &Arguments, output: &mut Output) -> Result<(), Refusal> {
        match (&arguments[1].to_ascii_lowercase()[..], arguments.count()) {
            (b"id", 2) => output.integer(self.id),
            (b"getname", 2) if self.name.is_empty() => output.null(),
            (b"getname", 2) => _ = output.bulk(&self.name),
            (b"setname", 3) => {
                self.name = label(&arguments[2])?;
                output.simple("OK");
            }
            (b"setinfo", 4) => {
                let field = ["lib-name", "lib-ver"].iter().position(|field| is(&arguments[2], field));
                self.library[field.ok_or_else(Refusal::syntax)?] = label(&arguments[3])?;
                output.simple("OK");
            }
            (b"info", 2) => {
                let Self { id, remote, local, name, library: [library, version], .. } = self;
                let protocol = 2 + u8::from(output.is_resp3);
                output.document(&format!(
                    "id={id} addr={remote} laddr={local} name={name} db=0 user=default resp={protocol} \
                     lib-name={library} lib-ver={version}\n"
                ));
            }
            _ => return Err(Refusal::subcommand("CLIENT", &arguments[1])),
        }
        Ok(())
    }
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
