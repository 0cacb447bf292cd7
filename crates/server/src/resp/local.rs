//! The commands that are answered on the spot.

use super::arguments::Arguments;
use super::catalogue::{self, Local};
use super::client::Client;
use super::cluster::View;
use super::info::Report;
use super::output::Output;
use super::parser::integer;
use super::{Host, Refusal, slowlog};
use crate::Sink;

/// Nothing has been written if it fails.
pub fn answer(
    command: Local,
    arguments: &Arguments,
    client: &mut Client,
    host: &Host,
    sink: &dyn Sink,
    output: &mut Output,
) -> Result<(), Refusal> {
    let local = client.local;
    let report = || Report { host, sink, node: sink.status(), port: local.port() };
    match command {
        Local::Ping if arguments.count() == 1 => output.simple("PONG"),
        Local::Ping if arguments.count() > 2 => return Err(Refusal::arity("ping")),
        Local::Ping | Local::Echo => _ = output.bulk(&arguments[1]),
        Local::Select if integer(&arguments[1])? != 0 => {
            return Err(Refusal::new("ERR DB index is out of range"));
        }
        Local::Select | Local::Quit | Local::ReadMode => output.simple("OK"),
        Local::Time => {
            let now = sink.time();
            output.array(2);
            output.bulk(now.as_secs().to_string()).bulk(now.subsec_micros().to_string());
        }
        Local::Slowlog => {
            client.check_access(slowlog::resets(arguments))?;
            slowlog::slowlog(arguments, sink, output)?;
        }
        Local::Role => {
            output.array(3);
            output.bulk("master").integer(0);
            output.array(0);
        }
        Local::Auth => client.auth(arguments, host, output)?,
        Local::Hello => client.hello(arguments, host, output)?,
        Local::Client => client.client(arguments, sink, output)?,
        Local::Info => report().info(arguments, output),
        Local::Config => report().config(arguments, output)?,
        Local::Command => catalogue::command(arguments, output)?,
        Local::Cluster => View { host, local }.cluster(arguments, output)?,
    }
    Ok(())
}
