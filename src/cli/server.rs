//! The flags that every command which talks to a node shares.

use std::path::PathBuf;
use std::time::Duration;

use super::output::Failure;
use nvmerail_client::{Client, Condition, Options, Version};
use nvmerail_proto::config::{Address, RdmaConfig, Switch, Token};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Server {
    /// The node, or any node of a cluster: tcp://HOST:PORT or rdma://HOST:PORT
    #[arg(long, short, value_name = "URL", env = "NVMERAIL_SERVER", default_value = "tcp://127.0.0.1:7400")]
    pub server: Address,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The file with the node's token
    #[arg(long, value_name = "FILE", env = "NVMERAIL_TOKEN_FILE")]
    pub token_file: Option<PathBuf>,
    /// How long to wait for the node
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = nvmerail_proto::text::parse_time)]
    pub timeout: Duration,
    /// Connect from this NIC, given by address, interface or RDMA device; may be a list
    #[arg(long = "nic", value_name = "NIC", env = "NVMERAIL_NICS", value_delimiter = ',')]
    pub nics: Vec<String>,
    /// The RoCE traffic class [default: the node's]
    #[arg(long, value_name = "N", env = "NVMERAIL_TRAFFIC_CLASS")]
    traffic_class: Option<u8>,
    /// Let the RDMA NIC reorder its PCIe writes: auto, on or off
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_value = "auto", default_missing_value = "on")]
    relaxed_ordering: Switch,
    /// How long the RDMA NIC waits for an acknowledgement before it sends again
    #[arg(long, value_name = "TIME", env = "NVMERAIL_ACK_TIMEOUT", value_parser = RdmaConfig::parse_ack_timeout)]
    ack_timeout: Option<Duration>,
}

impl Server {
    pub fn connect(&self) -> Result<Client, Failure> {
        Ok(Client::connect_with(&self.server.to_string(), self.connection.options()?.single_connection())?)
    }

    /// To every worker, for many operations at once.
    pub fn connect_fully(&self) -> Result<Client, Failure> {
        Ok(Client::connect_with(&self.server.to_string(), self.connection.options()?)?)
    }
}

impl Connection {
    pub fn options(&self) -> Result<Options, Failure> {
        let mut rdma = RdmaConfig::default();
        (rdma.traffic_class, rdma.ack_timeout) = (self.traffic_class, self.ack_timeout);
        rdma.relaxed_ordering = RdmaConfig::relaxes_ordering(self.relaxed_ordering);
        let token = self.token_file.as_ref().map(Token::from_file).transpose()?;
        Ok(Options::new().timeout(self.timeout).rdma(rdma).nics(&self.nics).token(token))
    }
}

#[derive(clap::Args)]
pub struct IfVersion {
    /// Go ahead only if the value has this version, as `stat` shows it
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
}

impl IfVersion {
    pub fn condition(&self) -> Condition {
        self.if_version.map_or(Condition::Always, |number| Condition::IfVersion(Version::from_u64(number)))
    }
}
