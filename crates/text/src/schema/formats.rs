//! Regular expressions for the string formats of JSON Schema.

use serde_json::Value;

/// Formats of Pydantic and OpenAPI that say what a value is for, and that any value fits.
const FREE_FORMATS: [&str; 7] = ["binary", "password", "path", "int32", "int64", "float", "double"];

/// Formats of JSON Schema, Pydantic and zod for which there is no regular expression here.
const UNENFORCED_FORMATS: [&str; 18] = [
    "color",
    "directory-path",
    "file-path",
    "fraction",
    "idn-email",
    "idn-hostname",
    "iri",
    "iri-reference",
    "json-pointer",
    "json-string",
    "jwt",
    "multi-host-uri",
    "name-email",
    "regex",
    "relative-json-pointer",
    "uri-reference",
    "uri-template",
    "zoneinfo",
];

pub(super) fn is_free_format(format: &Value) -> bool {
    FREE_FORMATS.iter().any(|free| format == free)
}

/// Whether a format is known, but cannot be enforced. A network's address must have no bits set past its prefix.
pub(super) fn is_unenforced_format(format: &Value) -> bool {
    let networks = ["ipv4network", "ipv6network", "ipvanynetwork"];
    UNENFORCED_FORMATS.iter().chain(&networks).any(|known| format == known)
}

/// The regular expression of a `format`. No other format is enforced.
pub(crate) fn pattern_of(format: &Value) -> Option<String> {
    let date = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    let minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{minute}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{minute})");
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let host = format!(r"{label}(\.{label})*");
    let hex = "[0-9a-fA-F]";
    // `::` stands for at least one of the eight groups.
    let groups = |most: usize| match most {
        0 => String::new(),
        _ => format!("({hex}{{1,4}}(:{hex}{{1,4}}){{0,{}}})?", most - 1),
    };
    let short = Vec::from_iter((0..8).map(|before| format!("{}::{}", groups(before), groups(7 - before))));
    // An IPv4 address may stand for the last two groups.
    let ipv4 = format!(r"{byte}(\.{byte}){{3}}");
    let mixed = Vec::from_iter((0..6).map(|before| format!("{}::({hex}{{1,4}}:){{0,{}}}", groups(before), 5 - before)));
    let mixed = format!("(({hex}{{1,4}}:){{6}}|{}){ipv4}", mixed.join("|"));
    let ipv6 = format!("({hex}{{1,4}}(:{hex}{{1,4}}){{7}}|{}|{mixed})", short.join("|"));
    let ipv4_interface = format!(r"{ipv4}(\x2f([12]?[0-9]|3[0-2]))?");
    let ipv6_interface = format!(r"{ipv6}(\x2f([1-9]?[0-9]|1[01][0-9]|12[0-8]))?");
    let base64 = |digit: &str| format!("({digit}{{4}})*({digit}{{4}}|{digit}{{3}}=|{digit}{{2}}==)");
    Some(match format.as_str()? {
        "date" => date.into(),
        "time" => time,
        "date-time" => format!("{date}[tT]{time}"),
        "duration" => {
            let clock = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            format!("P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({clock})?|{clock}|[0-9]+W)")
        }
        "email" => {
            let word = r"[a-zA-Z0-9!#$%&'*+\x2f=?^_`{|}~-]+";
            format!(r"{word}(\.{word})*@({host}|\[{ipv4}\])")
        }
        "hostname" => host,
        "ipv4" => ipv4,
        "ipv6" => ipv6,
        "uuid" => format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}"),
        versioned @ ("uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8") => {
            format!("{hex}{{8}}-{hex}{{4}}-{}{hex}{{3}}-[89abAB]{hex}{{3}}-{hex}{{12}}", &versioned[4..])
        }
        "ipvanyaddress" => format!("({ipv4}|{ipv6})"),
        "ipv4interface" => ipv4_interface,
        "ipv6interface" => ipv6_interface,
        "ipvanyinterface" => format!("({ipv4_interface}|{ipv6_interface})"),
        "base64" | "byte" => base64(r"[a-zA-Z0-9+\x2f]"),
        "base64url" => base64("[a-zA-Z0-9_-]"),
        "uri" => {
            let any_of = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{hex}{{2}})");
            let part = any_of(":@");
            let path = any_of(r":@\x2f");
            let query = any_of(r":@\x2f?");
            let authority = format!(r"({}*@)?(\[{ipv6}\]|{}*)(:[0-9]*)?", any_of(":"), any_of(""));
            let hier_part = format!(r"\x2f\x2f{authority}(\x2f{path}*)?|\x2f?({part}{path}*)?");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({hier_part})(\?{query}*)?(#{query}*)?")
        }
        _ => return None,
    })
}
