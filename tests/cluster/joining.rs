//! Which nodes may join, and how they reach etcd.

use std::fs;
use std::process::Command;

use common::cluster::Cluster;
use common::etcd::{Etcd, own_subnet};
use common::fixture::{assert_stored, numbered, store};
use common::program::{Ended, Server, column, nvmerail, run};
use nvmerail::client::{ErrorKind, Options};
use serde_json::json;

fn serve(cluster: &Cluster, node: usize) -> Ended {
    run(&mut nvmerail(&cluster.folder_of(node), &["serve", "-c", "node.toml"]))
}

#[test]
fn a_new_node_hides_no_key_while_the_others_are_down() {
    let mut cluster = Cluster::on_loopback(2, 1, false);
    cluster.start(0);
    let error = cluster.client(Options::new()).put("k", b"").unwrap_err();
    assert!(error.to_string().contains("cluster rebalance"), "{error}");
    cluster.operate(&["rebalance"]).succeeded();
    let keys = numbered("k", 20);
    store(&mut cluster.client(Options::new()), &keys);
    cluster.kill(0);
    cluster.start(1);
    let mut client = cluster.server(1).client(Options::new());
    for error in keys.iter().flat_map(|key| [client.get(key).err(), client.put(key, b"").err()]) {
        assert_eq!(error.unwrap().kind(), ErrorKind::Unavailable);
    }
    cluster.operate(&["rebalance"]).failed(1, &["node ash cannot take part", "nothing was changed"]);
    cluster.start(0);
    assert_stored(&mut cluster.server(1).client(Options::new()), &keys);
}

#[test]
fn a_reformatted_member_is_refused_until_its_keys_are_given_up() {
    let mut cluster = Cluster::on_loopback(2, 1, false).started();
    let [kept, lost] = [0, 1].map(|node| cluster.keys_on(node, "k", 5));
    let mut client = cluster.client(Options::new());
    store(&mut client, &[&kept[..], &lost].concat());
    cluster.kill(1);
    let config = cluster.config(1);
    nvmerail::node::format(&config, &Vec::from_iter(config.drives().cloned())).unwrap();
    serve(&cluster, 1).failed(1, &["name birch is taken", "cluster remove birch --accept-data-loss"]);
    assert_eq!(client.get(&lost[0]).unwrap_err().kind(), ErrorKind::Unavailable);

    cluster.operate(&["remove", "birch", "--accept-data-loss"]).succeeded();
    cluster.start(1);
    cluster.operate(&["rebalance"]).succeeded();
    assert_stored(&mut client, &kept);
    assert!(client.get(&lost[0]).unwrap().is_none());
    store(&mut client, &lost);
}

#[test]
fn a_wrong_etcd_name_or_token_is_named_and_changes_nothing() {
    let mut cluster = Cluster::on_loopback(2, 1, false);
    cluster.start(0);
    cluster.operate(&["rebalance"]).succeeded();
    store(&mut cluster.client(Options::new()), &numbered("k", 5));
    let status = |cluster: &Cluster| cluster.operate(&["status", "--json"]).succeeded().json();
    let (before, url) = (status(&cluster), cluster.etcd.url.clone());
    cluster.operate(&["init"]).failed(1, &["already", "--name"]);
    cluster.operate(&["status", "--name", "other"]).failed(1, &["no cluster \"other\""]);
    cluster.operate(&["init", "--name", "other"]).succeeded();
    cluster.kill(0);
    let _other = {
        let folder = cluster.folder.path().join("other");
        let listen = cluster.url().replace("17400", "17499");
        let words = [
            "init", "other", "--size", "16MiB", "--etcd", &url, "--name", "other", "--node", "a", "--listen",
            &listen,
        ];
        run(&mut nvmerail(cluster.folder.path(), &words)).succeeded();
        Server::start(&folder)
    };

    for (node, old, new, words) in [
        (1, &*url, &*url.replace(":2379", ":2378"), "cannot use etcd at"),
        (1, &url, &url.replace(":2379", ":2380"), "does not answer as etcd"),
        (1, "birch", "ash", "name ash is taken"),
        (1, "node =", "name = 'none', node =", "no cluster \"none\""),
        (0, "\"ash\"", "'oak'", "those of node ash"),
        (0, "node =", "name = 'other', node =", "another cluster"),
        (0, "cluster =", "# cluster =", "belong to a cluster"),
    ] {
        cluster.edit_config(node, |text| text.replace(old, new));
        serve(&cluster, node).failed(1, &[words]);
        cluster.edit_config(node, |text| text.replace(new, old));
    }
    cluster.start(0);
    fs::write(cluster.folder_of(1).join("token"), "a token that no other node has").unwrap();
    cluster.edit_config(1, |text| text.replace("../token", "token"));
    serve(&cluster, 1).failed(1, &["node ash refuses this node's token"]);
    assert_eq!(status(&cluster), before);
}

#[test]
fn the_map_has_the_addresses_that_a_node_advertises() {
    let mut cluster = Cluster::on_loopback(1, 1, false);
    let (public, port) = (cluster.url().to_owned(), fastrand::u16(20_000..30_000));
    let (listen, public_url) = (format!("tcp://0.0.0.0:{port}"), public.replace("17400", &port.to_string()));
    cluster.edit_config(0, |text| text.replace(&public, &listen));
    serve(&cluster, 0).failed(1, &["wildcard", "`advertise`"]);
    cluster.edit_config(0, |text| format!("{text}advertise = ['{public_url}']\n"));
    cluster.start(0);
    let shards = cluster.operate(&["status", "--json"]).succeeded().json()["shards"].take();
    assert_eq!(column(&shards, "addresses"), [json!([public_url])]);
    let words = ["status", "--token-file", "token", "-s", &public_url];
    let report =
        String::from_utf8(run(&mut nvmerail(cluster.folder.path(), &words)).succeeded().stdout).unwrap();
    assert!(report.contains(&format!("advertise  {public_url}")), "{report}");
}

#[test]
fn a_node_reaches_etcd_with_tls_and_a_password_past_an_endpoint_that_is_down() {
    let (folder, host) = (tempfile::tempdir().unwrap(), format!("{}.1", own_subnet()));
    let here = |program: &str, words: &str| {
        run(Command::new(program).current_dir(folder.path()).args(words.split_whitespace()))
    };
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    here("openssl", &format!("{new} -subj /CN=ca -keyout ca.key -out ca.pem")).succeeded();
    // With a password, etcd's gateway takes only a certificate that names no user.
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -subj /O=test";
    here("openssl", &format!("{new} {signed} -addext subjectAltName=IP:{host} -keyout own.key -out own.pem"))
        .succeeded();
    let files = [("cert-file", "own.pem"), ("key-file", "own.key"), ("trusted-ca-file", "ca.pem")];
    let flags = files.map(|(flag, name)| format!("--{flag}={}", folder.path().join(name).display()));
    let etcd = Etcd::start_with("https", &host, [&flags[..], &["--client-cert-auth".to_owned()]].concat());
    for order in ["user add root:secret", "auth enable"] {
        here(
            "etcdctl",
            &format!("--endpoints {} --cacert ca.pem --cert own.pem --key own.key {order}", etcd.url),
        )
        .succeeded();
    }

    let program = |words: &str| here(common::program::program_path(), words);
    let (urls, tls) = (
        format!("https://{host}:2378,{}", etcd.url),
        "--ca-file ca.pem --cert-file own.pem --key-file own.key",
    );
    let init = format!("cluster init --etcd {urls} --user root --password-file password");
    fs::write(folder.path().join("password"), "wrong\n").unwrap();
    program(&init).failed(1, &["certificate"]);
    program(&format!("{init} {tls}")).failed(1, &["authentication failed"]);
    fs::write(folder.path().join("password"), "secret\n").unwrap();
    program(&format!("{init} {tls}")).succeeded();

    program(&format!("init . --etcd {urls} --node a --listen tcp://{host}:17400 --size 16MiB")).succeeded();
    let (path, keys) =
        (folder.path().join("node.toml"), "ca_file = 'ca.pem'\ncert_file = 'own.pem'\nkey_file = 'own.key'");
    let table = format!("[cluster]\n{keys}\nuser = 'root'\npassword_file = 'password'");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("[cluster]", &table)).unwrap();
    let server = Server::start(folder.path());
    program("cluster rebalance -c node.toml").succeeded();
    store(&mut server.client(Options::new()), &numbered("k", 3));
}
