//! Several tokens and passwords, those that only read, and changing them while the node serves.

use std::fs;

use common::fixture::{Site, assert_holds};
use common::program::{Ended, Server, nvmerail, run, wait_for};
use common::resp::{Redis, Reply, with_redis};
use nvmerail::client::{Client, Error, ErrorKind, Expiry, Options};
use nvmerail::config::Token;
use nvmerail::node::Node;

const FILES: &str = "token_file = 'tokens'\nread_only_token_file = 'readers'\n";

fn site() -> Site {
    // `reload` has to find the node by its config.
    let host = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
    let mut site = Site::new(&with_redis().listen(
        [format!("tcp://{host}:17400"), format!("redis://{host}:0")].map(|url| url.parse().unwrap()),
    ));
    for (file, text) in [
        ("tokens", "first\r\n\r\n second \r\n"),
        ("readers", "reader"),
        ("passwords", "one\ntwo"),
        ("guests", "guest"),
    ] {
        fs::write(site.folder.path().join(file), text).unwrap();
    }
    let redis = "[redis]\npassword_file = 'passwords'\nread_only_password_file = 'guests'\n";
    site.edit(|text| format!("{FILES}{}", text.replace("[redis]\n", redis)));
    site
}

fn connect(server: &Server, token: &str) -> Result<Client, Error> {
    Client::connect_with(&server.url(), Options::new().token(Token::new(token)))
}

fn log_in(server: &Server, password: &str) -> Redis {
    let mut redis = Redis::among(&server.status.shards[0].listen);
    assert_eq!(redis.ask(&format!("AUTH {password}")), Reply::ok());
    redis
}

fn reload(site: &Site, process: u32) -> Ended {
    run(&mut nvmerail(site.folder.path(), &["reload", "-c", "node.toml", &process.to_string()]))
}

#[test]
fn each_line_is_a_secret_and_a_read_only_one_changes_nothing() {
    let site = site();
    let server = Server::start(site.folder.path());
    ["first", "second"]
        .into_iter()
        .for_each(|token| _ = connect(&server, token).unwrap().put("key", b"old").unwrap());
    assert_eq!(connect(&server, "first\r\n\r\n second").unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(log_in(&server, "two").ask("SET key old"), Reply::ok());

    let (mut reader, mut guest) = (connect(&server, "reader").unwrap(), log_in(&server, "guest"));
    let refusals = [
        reader.put("key", b"new").unwrap_err(),
        reader.put("key", &[1; 100_000]).unwrap_err(),
        reader.delete("key").unwrap_err(),
        reader.expire("key", Expiry::Never).unwrap_err(),
    ];
    assert!(
        refusals
            .iter()
            .all(|error| error.kind() == ErrorKind::Denied && error.to_string().contains("only read"))
    );
    for line in ["SET key new", "DEL key", "GETDEL key", "EXPIRE key 0", "FLUSHDB", "SLOWLOG RESET"] {
        guest.ask(line).assert_error("NOPERM");
    }
    guest.call(&[b"SET", b"key", &[1; 100_000]]).assert_error("NOPERM");
    assert_eq!((guest.ask("GET key").text(), reader.list("").count()), ("old".to_owned(), 1));
    assert_holds(&mut reader, "key", b"old");
}

#[test]
fn a_reload_shuts_a_withdrawn_secret_out_of_its_open_connections_and_leaves_the_others() {
    let site = site();
    let server = Server::start(site.folder.path());
    let write = |file: &str, text: &str| fs::write(site.folder.path().join(file), text).unwrap();
    write("own", "first");
    let own = Options::new().token(Token::from_file(site.folder.path().join("own")).unwrap());
    let mut following = Client::connect_with(&server.url(), own).unwrap();
    let [mut withdrawn, mut kept] = ["first", "second"].map(|token| connect(&server, token).unwrap());
    let [mut one, mut two] = ["one", "two"].map(|password| log_in(&server, password));
    assert_eq!(one.ask("MULTI"), Reply::ok());
    [("readers", ""), ("tokens", "third\nsecond"), ("own", "wrong\nthird"), ("passwords", "two\nthree")]
        .into_iter()
        .for_each(|(file, text)| write(file, text));
    assert_eq!(
        reload(&site, server.process.id()).succeeded().stdout,
        b"the node takes 2 tokens and 3 passwords\n"
    );

    kept.put("key", b"1").and(following.put("key", b"2")).unwrap();
    assert_eq!(withdrawn.put("key", b"3").unwrap_err().kind(), ErrorKind::Denied);
    one.ask("GET key").assert_error("NOAUTH");
    assert_eq!(one.ask("AUTH three"), Reply::ok());
    one.ask("EXEC").assert_error("EXECABORT");
    assert_eq!(connect(&server, "reader").unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!([one.ask("GET key").text(), two.ask("GET key").text()], ["2", "2"]);
}

#[test]
fn a_reload_that_finds_a_bad_file_fails_and_changes_nothing() {
    let site = site();
    let server = Server::start(site.folder.path());
    fs::write(site.folder.path().join("tokens"), "third").unwrap();
    fs::write(site.folder.path().join("passwords"), "").unwrap();
    reload(&site, server.process.id()).failed(2, &["redis.password_file", "is empty"]);
    let mut client = connect(&server, "first").unwrap();
    assert!(wait_for("the reload", || client.status().unwrap().secrets.error).contains("is empty"));
    assert_eq!(connect(&server, "third").unwrap_err().kind(), ErrorKind::Denied);
    reload(&site, std::process::id()).failed(2, &["is no node"]);
}

#[test]
fn a_file_that_would_let_the_wrong_clients_in_is_refused() {
    for (file, text, said) in [
        ("tokens", "# the new one\nfirst", "no comments"),
        ("readers", "#reader", "no comments"),
        ("tokens", "f\0i\0\r\0\n\0", "UTF-8"),
        ("readers", "other\nsecond", "could write"),
        ("guests", "two", "could write"),
        ("guests", "reader", "in clear"),
    ] {
        let site = site();
        fs::write(site.folder.path().join(file), text).unwrap();
        let refusal = Node::start(&site.config).unwrap_err().to_string();
        assert!(refusal.contains(said), "{refusal}");
    }
    let mut site = site();
    site.config.token_file = None;
    assert!(Node::start(&site.config).unwrap_err().to_string().contains("needs `token_file`"));
}
