//! SLOWLOG: the shard's slow requests, from every transport.

use super::arguments::Arguments;
use super::output::Output;
use super::parser::integer;
use super::{Refusal, is};
use crate::Sink;
use nvmerail_proto::stats::SlowRequest;

const USUAL_COUNT: i64 = 10;

pub fn resets(arguments: &Arguments) -> bool {
    is(&arguments[1], "reset")
}

pub fn slowlog(arguments: &Arguments, sink: &dyn Sink, output: &mut Output) -> Result<(), Refusal> {
    match arguments.count() {
        2 if is(&arguments[1], "len") => output.integer(sink.slow_requests().len()),
        2 if resets(arguments) => {
            sink.forget_slow_requests();
            output.simple("OK");
        }
        2 | 3 if is(&arguments[1], "get") => {
            let count =
                arguments.from(2).next().map_or(Ok(USUAL_COUNT), integer).ok().filter(|&count| count >= -1);
            let count =
                count.ok_or_else(|| Refusal::new("ERR count should be greater than or equal to -1"))?;
            let mut all = sink.slow_requests();
            all.truncate(count.try_into().unwrap_or(usize::MAX));
            output.array(all.len());
            all.iter().for_each(|request| write(request, output));
        }
        _ => return Err(Refusal::subcommand("SLOWLOG", &arguments[1])),
    }
    Ok(())
}

/// Where its time went follows the key, in place of further arguments.
fn write(request: &SlowRequest, output: &mut Output) {
    let waits = request.waits();
    output.array(6);
    [request.id, request.ended_at_ms / 1000, request.duration_us]
        .into_iter()
        .for_each(|number| output.integer(number));
    output.array(3 + usize::from(request.drive.is_some()) + waits.len());
    output.bulk(
        match &*request.op {
            "put" => "SET",
            "delete" => "DEL",
            "list" => "SCAN",
            "count" => "DBSIZE",
            "flush" => "FLUSHDB",
            other => other,
        }
        .to_ascii_uppercase(),
    );
    output.bulk(&request.key).bulk(format!("bytes={}", request.bytes));
    request.drive.into_iter().for_each(|position| _ = output.bulk(format!("position={position}")));
    waits.iter().for_each(|(name, time)| _ = output.bulk(format!("{name}={time}us")));
    output
        .bulk(request.client.map_or_else(String::new, |address| address.to_string()))
        .bulk(&request.client_name);
}
