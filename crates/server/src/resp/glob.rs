//! The patterns of SCAN and CONFIG GET: `*`, `?`, `[a-z]`, `[^a]`, and `\` before any byte.

/// Its time is at most the product of the two lengths, however many stars there are.
pub fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let (mut pattern, mut text, mut after_star) = (pattern, text, None);
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, after_star) = (rest, Some((rest, text)));
        } else if let Some(rest) = text.first().and_then(|&byte| take(pattern, byte)) {
            (pattern, text) = (rest, &text[1..]);
        } else if text.is_empty() {
            return pattern.is_empty();
        } else if let Some((rest, [_, later @ ..])) = after_star {
            (pattern, text, after_star) = (rest, later, Some((rest, later)));
        } else {
            return false;
        }
    }
}

/// What every match starts with.
pub fn literal_prefix(pattern: &[u8]) -> &[u8] {
    &pattern[..pattern.iter().position(|byte| b"*?[\\".contains(byte)).unwrap_or(pattern.len())]
}

/// The rest of the pattern, if its start matches this one byte.
fn take(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_member, rest) = take_class(class, byte);
            (!is_member, rest)
        }
        [b'[', class @ ..] => take_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    is_match.then_some(rest)
}

fn take_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut is_member = false;
    loop {
        let (from, to);
        (from, to, class) = match class {
            [] => return (is_member, class),
            [b']', rest @ ..] => return (is_member, rest),
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        is_member |= (from.min(to)..=from.max(to)).contains(&&byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_pattern_takes_what_it_should_and_no_more() {
        for (pattern, taken, left) in [
            ("a*c", "abbc", "abcd"),
            ("*b*", "b", "a"),
            ("a?", "ab", "a"),
            ("[c-a]x", "bx", "dx"),
            ("[^ab]", "c", "b"),
            ("\\*\\", "*\\", "a\\"),
            ("[\\]a", "]", "\\"),
        ] {
            assert!(matches(pattern.as_bytes(), taken.as_bytes()), "{pattern}");
            assert!(!matches(pattern.as_bytes(), left.as_bytes()), "{pattern}");
        }
    }

    #[test]
    fn many_stars_do_not_take_for_ever() {
        assert!(!matches(&[&b"a*".repeat(500)[..], b"b"].concat(), &[b'a'; 1024]));
    }
}
