//! Values and runs of entries made from a fuzzer's input: mostly sound, so that recovery goes on.

use crate::entry::encode_put;
use crate::extent::{Extent, HEADER, inline_capacity};
use crate::record::Checksum;
use crate::{Attributes, Entry, ValueBuf};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::fuzz_input::Input;
use nvmerail_proto::limits::{BLOCK, CHUNK, MAX_KEY, PAGE, narrow};
use nvmerail_proto::wire::Version;

/// Short keys are few, so that entries often meet on one.
fn key(input: &mut Input<'_>) -> Vec<u8> {
    let len = if input.one_in(4) { MAX_KEY - input.below(MAX_KEY) } else { 1 };
    vec![input.byte() % 32; len]
}

/// A sound value whose records lie from `next_page` on, which it advances.
pub fn value(input: &mut Input<'_>, next_page: &mut PageNo) -> ValueBuf {
    let key = key(input);
    let size: usize = narrow(input.number(22));
    let checksum = ((1..=BLOCK).contains(&size) && !input.one_in(4))
        .then(|| Checksum::new(narrow(input.number(32)), &[]));
    let header = if checksum.is_some() { PageCount(0) } else { HEADER };
    let most_pages = CHUNK / PAGE - input.below(CHUNK / PAGE);
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < size {
        let len = (size - offset).min(CHUNK - offset % CHUNK).min(most_pages * PAGE);
        let is_inline = checksum.is_none() && offset % CHUNK == 0 && len <= inline_capacity(key.len());
        let pages = if is_inline { HEADER } else { header + PageCount::holding(len) };
        extents.push(Extent { start: *next_page, pages }.pack());
        *next_page = *next_page + pages;
        offset += len;
    }
    let [expires_at, whole_size] = [(); 2].map(|()| input.one_in(8).then(|| input.number(64)));
    let attributes = Attributes { expires_at, is_pinned: input.one_in(8), whole_size };
    ValueBuf::new(&key, Version(input.number(64).max(1)), size, &extents, checksum, attributes)
}

/// One to eight entries, or now and then bytes that only resemble one.
pub fn run(input: &mut Input<'_>, next_page: &mut PageNo) -> Vec<u8> {
    let mut run = Vec::new();
    for _ in 0..=input.below(8) {
        let start = run.len();
        match input.below(64) {
            0..48 => encode_put(&value(input, next_page), narrow(input.number(32)), &mut run),
            48..62 => Entry::Delete(key(input).into()).encode(&mut run),
            62 => {
                let mut anywhere = PageNo(input.number(47));
                Entry::Put(value(input, &mut anywhere)).encode(&mut run);
            }
            _ => run.extend_from_slice(input.bytes(64)),
        }
        if input.one_in(64) {
            input.patch(&mut run[start..]);
        }
    }
    run
}
