//! How the load reaches the node: from inside it, or from a client over a transport.

use super::agent::Connection;
use crate::ToolError;
use nvmerail_node::config::Config;
use nvmerail_proto::config::{Address, Scheme};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// The workers make up their own requests
    Local,
    Tcp,
    Rdma,
}

/// What the user asked for.
pub struct NetworkOptions {
    pub transport: Option<Transport>,
    pub listen: Option<Address>,
    /// A shell command that runs its arguments where the client is to be.
    pub client: Option<String>,
    pub nics: Vec<String>,
    pub threads: Option<usize>,
}

pub struct Network {
    /// One for each shard.
    pub listen: Vec<Address>,
    pub client: Option<String>,
    pub connection: Connection,
}

fn usage<T>(problem: &str) -> Result<T, ToolError> {
    Err(ToolError::usage(problem))
}

impl NetworkOptions {
    fn is_local(&self) -> Result<bool, ToolError> {
        let needs_client =
            self.listen.is_some() || self.client.is_some() || self.threads.is_some() || !self.nics.is_empty();
        match self.transport {
            Some(Transport::Local) if needs_client => {
                usage("--transport local has no client; leave out --listen, --client, --nic and --threads")
            }
            transport => Ok(transport.map_or(!needs_client, |transport| transport == Transport::Local)),
        }
    }

    fn suits(&self, address: &Address) -> bool {
        address.is_native()
            && self
                .transport
                .is_none_or(|wanted| (wanted == Transport::Rdma) == (address.scheme() == Scheme::Rdma))
    }

    /// Finds the mistakes that show without a config.
    pub fn check(&self, has_config: bool) -> Result<(), ToolError> {
        match (self.is_local()?, &self.listen) {
            (false, Some(address)) if !address.is_native() => {
                usage("compare's client speaks no Redis; give --listen a tcp:// or rdma:// address")
            }
            (false, Some(address)) if !self.suits(address) => {
                usage("--listen and --transport disagree; keep one")
            }
            (false, None) if !has_config && self.transport == Some(Transport::Rdma) => {
                usage("RDMA needs the address of a NIC; give --listen rdma://ADDRESS")
            }
            _ if self.client.as_ref().is_some_and(|command| command.trim().is_empty()) => {
                usage("--client is empty; give a command such as 'ssh HOST'")
            }
            _ => Ok(()),
        }
    }

    /// `None` is a local run.
    pub fn network(&self, config: &Config) -> Result<Option<Network>, ToolError> {
        if self.is_local()? {
            return Ok(None);
        }
        if config.cluster.node.is_some() {
            return usage(
                "a client would load the cluster's other nodes too; compare this node with --transport local",
            );
        }
        let listen = match (&self.listen, &config.shards[..]) {
            (Some(address), [_]) => Some(vec![address.clone()]),
            (Some(_), _) => return usage("--listen suits a node with one shard; use --transport"),
            (None, shards) => {
                // Each shard must take the same transport, and the first has the choice.
                let scheme = shards[0].listen.iter().find(|address| self.suits(address)).map(Address::scheme);
                let is_it = |address: &&Address| Some(address.scheme()) == scheme;
                shards.iter().map(|shard| shard.listen.iter().find(is_it).cloned()).collect()
            }
        };
        let Some(listen) = listen else {
            return usage(
                "not every shard listens on that transport; add it to `listen`, or give --listen URL",
            );
        };
        if listen[0].is_wildcard() && self.client.is_some() {
            return usage(
                "the node listens on every address, and the client needs one; give it with --listen URL",
            );
        }
        let connection = Connection {
            token: config.token()?.map(|token| token.secret().to_vec()),
            nics: self.nics.clone(),
            threads: self.threads.unwrap_or(1),
            traffic_class: config.rdma.traffic_class,
            relaxed_ordering: config.rdma.relaxed_ordering,
            ack_timeout: config.rdma.ack_timeout,
            machine: nvmerail_sys::host::boot_id(),
            ..Connection::default()
        };
        Ok(Some(Network { listen, client: self.client.clone(), connection }))
    }
}
