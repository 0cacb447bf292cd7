//! The settings for joining a cluster and for moving keys, and the addresses that a shard gives out.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::ShardConfig;
use nvmerail_proto::config::{Address, ClusterMap, ConfigError, settings};

/// The `[cluster]` table.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// The URLs of the etcd that holds the map. With none, the node's own shards share all slots.
    pub etcd: Vec<String>,
    /// The cluster's name, which tells it from others in the same etcd.
    pub name: String,
    /// The node's name in the cluster.
    pub node: Option<String>,
    /// The certificates that etcd's must chain to.
    pub ca_file: Option<PathBuf>,
    /// The certificate to show to etcd.
    pub cert_file: Option<PathBuf>,
    /// That certificate's key.
    pub key_file: Option<PathBuf>,
    /// The user to log in to etcd as.
    pub user: Option<String>,
    /// The file with that user's password.
    pub password_file: Option<PathBuf>,
    /// Read only so that the error can name the upgrade step.
    map: Option<PathBuf>,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            etcd: Vec::new(),
            name: "default".to_owned(),
            node: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
            user: None,
            password_file: None,
            map: None,
        }
    }
}

impl ClusterConfig {
    pub(super) fn files(&mut self) -> [&mut Option<PathBuf>; 4] {
        [&mut self.ca_file, &mut self.cert_file, &mut self.key_file, &mut self.password_file]
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let (key, problem) = match (&self.map, &self.node) {
            (Some(map), _) => (
                "cluster.map",
                format!(
                    "is no longer read, since etcd now holds the map. Run `nvmerail cluster init --etcd URL --from {}` \
                     once, which keeps every key in place, and then put `etcd = [URL]` and `node = NAME` in its place",
                    map.display()
                ),
            ),
            (_, None) if self.etcd.is_empty() => return Ok(()),
            (_, None) => (
                "cluster.node",
                "is missing; give the node a name that no other in the cluster has".to_owned(),
            ),
            _ if self.etcd.is_empty() => {
                ("cluster.etcd", "is missing; list its URLs, such as [\"http://192.0.2.7:2379\"]".to_owned())
            }
            (_, Some(node)) => return check_name("cluster.node", node).and_then(|()| self.check_etcd()),
        };
        Err(ConfigError::setting(key, problem))
    }

    /// The keys that say how to reach the cluster's map.
    pub(crate) fn check_etcd(&self) -> Result<(), ConfigError> {
        let is_url = |url: &&String| {
            url.parse::<ureq::http::Uri>().is_ok_and(|url| {
                matches!(url.scheme_str(), Some("http" | "https"))
                    && url.path() == "/"
                    && url.authority().is_some_and(|place| !place.as_str().contains('@'))
            })
        };
        if let Some(url) = self.etcd.iter().find(|url| !is_url(url)) {
            let shown = url.rsplit('@').next().unwrap_or_default();
            return Err(ConfigError::setting(
                "cluster.etcd",
                format!("has {shown:?}; write URLs such as \"http://192.0.2.7:2379\", with no user or path"),
            ));
        }
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err(ConfigError::setting(
                "cluster.cert_file",
                "and `cluster.key_file` go together; give both",
            ));
        }
        if self.user.is_some() != self.password_file.is_some() {
            return Err(ConfigError::setting(
                "cluster.user",
                "and `cluster.password_file` go together; give both",
            ));
        }
        check_name("cluster.name", &self.name)
    }
}

fn check_name(key: &'static str, name: &str) -> Result<(), ConfigError> {
    let unusable = || {
        ConfigError::setting(
            key,
            format!("is {name:?}; use 1 to 63 letters, digits, dots, dashes and underscores"),
        )
    };
    ClusterMap::is_a_name(name).then_some(()).ok_or_else(unusable)
}

/// The `[moves]` table.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MovesConfig {
    /// The most bytes that each shard copies in a second.
    #[serde(deserialize_with = "settings::rate")]
    pub rate: u64,
    /// How long a cache waits for a drive to come back before it goes on without it.
    #[serde(deserialize_with = "settings::time")]
    pub drive_timeout: Duration,
    /// How long a shard may stay away before its copies are rebuilt on others.
    #[serde(deserialize_with = "settings::time")]
    pub rebuild_after: Duration,
}

impl Default for MovesConfig {
    fn default() -> Self {
        Self {
            rate: 256 << 20,
            drive_timeout: Duration::from_secs(60),
            rebuild_after: Duration::from_secs(600),
        }
    }
}

impl MovesConfig {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if self.rate < 64 << 10 {
            return Err(ConfigError::setting(
                "moves.rate",
                "is too low for a move to end; give at least \"64KiB/s\", or a very high rate for no limit",
            ));
        }
        Ok(())
    }
}

impl ShardConfig {
    pub(super) fn check_advertised(&self) -> Result<(), ConfigError> {
        for address in &self.advertise {
            let problem = if address.is_wildcard() || address.port() == 0 {
                "give the host and port that clients connect to"
            } else if self.listen.iter().all(|listen| listen.scheme() != address.scheme()) {
                "`listen` needs an address of that transport too"
            } else {
                continue;
            };
            return Err(ConfigError::setting("advertise", format!("has {address}; {problem}")));
        }
        Ok(())
    }

    /// What clients are told. `bound` is `listen` with the ports that it got.
    pub(crate) fn advertised(&self, bound: &[Address]) -> Vec<Address> {
        if self.advertise.is_empty() { bound } else { &self.advertise }.to_vec()
    }

    /// What a cluster's map should say, where it now says `listed`. `None` if only `advertise` could tell.
    pub(crate) fn addresses_in_a_cluster(
        &self,
        bound: &[Address],
        listed: &[Address],
    ) -> Option<Vec<Address>> {
        let (loopback, public): (Vec<_>, Vec<_>) = bound.iter().cloned().partition(Address::is_loopback);
        let own = if public.is_empty() { loopback } else { public };
        let still_holds = listed.iter().all(|known| bound.iter().any(|listen| may_serve(listen, known)))
            && own.iter().all(|listen| listed.iter().any(|known| known.scheme() == listen.scheme()));
        match () {
            () if !self.advertise.is_empty() => Some(self.advertise.clone()),
            () if still_holds => Some(listed.to_vec()),
            () => Some(own).filter(|own| !own.iter().any(Address::is_wildcard)),
        }
    }
}

/// A host name always passes, since clients may resolve it differently.
fn may_serve(listen: &Address, public: &Address) -> bool {
    (listen.scheme(), listen.port()) == (public.scheme(), public.port())
        && (listen.is_wildcard() || listen.ip().zip(public.ip()).is_none_or(|(own, other)| own == other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_keeps_the_addresses_that_still_lead_to_the_shard() {
        let parse =
            |text: &str| Vec::from_iter(text.split_whitespace().map(|url| url.parse::<Address>().unwrap()));
        for (advertise, bound, listed, expected) in [
            ("", "tcp://192.0.2.1:1 tcp://127.0.0.1:1", "", Some("tcp://192.0.2.1:1")),
            ("", "tcp://0.0.0.0:1", "", None),
            ("", "tcp://0.0.0.0:1", "tcp://store-1:1", Some("tcp://store-1:1")),
            ("", "tcp://192.0.2.2:1", "tcp://192.0.2.1:1", Some("tcp://192.0.2.2:1")),
            (
                "",
                "tcp://192.0.2.1:1 redis://192.0.2.1:2",
                "tcp://192.0.2.1:1",
                Some("tcp://192.0.2.1:1 redis://192.0.2.1:2"),
            ),
            ("tcp://outside:9", "tcp://0.0.0.0:1", "tcp://store-1:1", Some("tcp://outside:9")),
        ] {
            let shard = ShardConfig { advertise: parse(advertise), ..ShardConfig::default() };
            assert_eq!(
                shard.addresses_in_a_cluster(&parse(bound), &parse(listed)),
                expected.map(parse),
                "{bound}"
            );
        }
    }
}
