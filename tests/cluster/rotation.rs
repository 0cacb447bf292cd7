//! Changing the token of a cluster that is under load.

use std::fs;

use common::cluster::Cluster;
use common::fixture::store;
use common::program::{nvmerail, run};
use common::raw::TOKEN;
use nvmerail::client::{Client, ErrorKind, Options};
use nvmerail::config::Token;

use crate::load::{fixed_keys, under_load};

#[test]
fn no_operation_fails_while_a_replicated_cluster_changes_its_token() {
    let mut cluster = Cluster::on_loopback(3, 1, false).replicated(2);
    store(&mut cluster.client(Options::new()), &fixed_keys());
    under_load(&mut cluster, &[], |cluster| {
        for tokens in [format!("{TOKEN}\nnew"), "new".to_owned()] {
            // The nodes and the clients share this file.
            fs::write(cluster.folder.path().join("token"), tokens).unwrap();
            for node in 0..3 {
                let process = cluster.server(node).process.id().to_string();
                run(&mut nvmerail(&cluster.folder_of(node), &["reload", "-c", "node.toml", &process]))
                    .succeeded();
            }
        }
        // It needs the connections between the nodes.
        cluster.operate(&["replicas", "3"]).succeeded();
    });
    for node in 0..3 {
        let server = cluster.server(node);
        let old = Client::connect_with(&server.url(), Options::new().token(Token::new(TOKEN)));
        assert_eq!(old.unwrap_err().kind(), ErrorKind::Denied);
        let status = server.client(Options::new()).status().unwrap();
        assert_eq!(status.shards[0].member.as_ref().unwrap().failovers, 0);
    }
}
