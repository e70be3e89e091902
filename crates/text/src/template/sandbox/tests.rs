use minijinja::context;

use super::*;
use crate::template::abort::Abort;

/// For the tests of every limit but time.
const NEVER: Duration = Duration::from_secs(3600);

fn render(source: &str, variables: Value, time_limit: Duration) -> Result<String, Error> {
    CompiledTemplate::new(source)?.render(variables, time_limit)
}

fn rendered(source: &str) -> String {
    render(source, context!(), NEVER).unwrap()
}

#[track_caller]
fn assert_stopped(source: &str, reason: &str) {
    let found = render(source, context!(), NEVER).map(|text| text.len()).map_err(|cause| cause.to_string());
    assert!(found.as_ref().is_err_and(|cause| cause.contains(reason)), "{source:.200}: {found:?}");
}

/// Sets `n.x` to `step` so many times.
fn grown(start: &str, step: &str, times: usize) -> String {
    format!("{{% set n = namespace(x={start}) %}}{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}")
}

#[test]
fn no_operator_or_call_builds_a_huge_value() {
    for expression in [
        "s * 65",
        "[s] * 65",
        "2 in 99999999 * ['a' * 999]",
        "(['a' * 999] * 99999999) | tojson",
        "[[s] * 9] * 9 == [[s] * 9] * 9",
        "{'a': [s] * 40, 'b': [s] * 40}",
        "dict(a=[s] * 40, b=[s] * 40)",
        "s.join(s)",
        "s | join(s)",
        "s | join(d=s)",
        "s.replace('a', s)",
        "s | replace('a', s)",
        "s | replace(new=s, old='')",
        "('{0}' * 99999).format(s)",
        "'{:>99999999999}'.format(1)",
        "'%99999999999d' | format(1)",
        "'%(a)99999999999d' | format(a=1)",
        "('\n' * 99999) | indent(s)",
        "('\n' * 9999999).splitlines()",
        "range(99999) | tojson(indent=s)",
        "range(99999) | tojson(separators=(s, s))",
        "([s] * 9) | pprint",
        "strftime_now('%255Y' * 999999)",
        "s.strip(s)",
        "s | trim(s)",
    ] {
        assert_stopped(&format!("{{% set s = 'a' * 1048576 %}}{{% set y = {expression} %}}"), "64 MiB");
    }
    let twice = "{% set s = ['a' * 1048576] * 40 %}{% set n = namespace() %}{% set n.a = s %}{% set n.a = s %}";
    assert_eq!(rendered(twice), "");
    assert_stopped(&format!("{twice}{{% set n.b = s %}}"), "64 MiB");
    for step in ["n.x ~ n.x", "n.x + n.x", "[n.x, n.x]"] {
        assert_stopped(&grown("'a' * 999", step, 60), "64 MiB");
    }
}

#[test]
fn output_is_bounded_wherever_it_goes() {
    let text = "a".repeat(1 << 20);
    for source in [
        format!("{{% for i in range(999) %}}{text}{{% endfor %}}"),
        format!("{{% set y %}}{{% for i in range(999) %}}{{{{ '{text}' }}}}{{% endfor %}}{{% endset %}}"),
        format!("{{% block b %}}{{% for i in range(999) %}}{text}{{% endfor %}}{{% endblock %}}"),
    ] {
        assert_stopped(&source, "64 MiB");
    }
    assert_eq!(rendered(&format!("{{% for i in range(16) %}}{text}{{% endfor %}}")).len(), 16 << 20);
}

#[test]
fn no_value_is_too_deep_or_holds_itself() {
    assert_eq!(rendered(&(grown("1", "[n.x]", 256) + "{{ n.x }}")).len(), 513);
    assert_stopped(&grown("1", "[n.x]", 257), "256 levels");
    for step in ["n", "[n]", "{'a': n}", "loop", "cycler(n.x)", "n.x | chain({})"] {
        assert_stopped(&grown("{}", step, 9), "inside another value");
    }
    assert_stopped(&grown("1", "namespace(x=n.x)", 300), "256 levels");
    let nested = "{% set a = namespace(x=1) %}{% set a.x = 2 %}{% set b = [namespace(a=a)] %}{{ b[0].a.x }}";
    assert_eq!(rendered(nested), "2");
    assert_stopped(&format!("{nested}{{% set a.x = 3 %}}"), "changes a namespace");
    assert_eq!(rendered(&(grown("[1, 2]", "(n.x[:] + []) * 1", 9999) + "{{ n.x }}")), "[1, 2]");
}

#[test]
fn tojson_takes_128_levels() {
    let written = |depth| grown("1", "[n.x]", depth) + "{{ n.x | tojson }}";
    assert_eq!(rendered(&written(128)).len(), 257);
    assert_stopped(&written(129), "128 levels");
}

#[test]
fn an_indent_of_more_than_256_counts_as_that() {
    for (filter, option) in [("'a\nb' | indent", "width"), ("[1] | tojson", "indent")] {
        let spaces = |width| rendered(&format!("{{{{ {filter}({option}={width}) }}}}")).matches(' ').count();
        assert_eq!([255, 256, 257].map(spaces), [255, 256, 256], "{filter}");
    }
}

#[test]
fn the_longest_chain_of_each_kind_compiles() {
    for (start, link, end, links) in [
        ("{{ ", "-", "a }}", MAX_TAG_TOKENS),
        ("{{ ", "not ", "a }}", MAX_TAG_TOKENS),
        ("{{ a", "|e", " }}", MAX_TAG_TOKENS / 2),
        ("{{ a", "()", " }}", MAX_TAG_TOKENS / 2),
        ("{{ a", " if a", " }}", MAX_TAG_TOKENS / 2),
        ("{% set ", "(", " %}", MAX_TAG_TOKENS),
        ("{% if a %}", "{% elif a %}", "{% endif %}", MAX_TOKENS / 4),
    ] {
        let found = render(&format!("{start}{}{end}", link.repeat(links - 4)), context!(), NEVER);
        assert!(!found.is_err_and(|cause| Abort::of(&cause) == Some(Abort::Exceeded)), "{link}");
        assert_stopped(&format!("{start}{}{end}", link.repeat(links)), "words and signs");
    }
}

#[test]
fn the_clock_stops_what_fuel_does_not_see() {
    for work in
        ["{% set y = a == b %}", "{% set y = a[0] %}", "{% set y = a.count('b') %}", "{% for c in a %}{% endfor %}"]
    {
        let found = render(work, context!(a => "a", b => "b"), Duration::ZERO);
        assert_eq!(found.unwrap_err().kind(), ErrorKind::OutOfFuel, "{work}");
    }
}

/// A thread that sleeps is off the CPU, like one that is suspended or starved.
#[test]
fn time_off_the_cpu_does_not_count() {
    let limit = Duration::from_millis(200);
    let suspend = Value::from_function(move || thread::sleep(2 * limit));
    assert_eq!(render("{% set y = suspend() %}{{ 'a' }}", context!(suspend), limit).unwrap(), "a");
}

#[test]
fn time_on_the_cpu_still_counts_after_a_pause() {
    let limit = Duration::from_millis(20);
    let suspend = Value::from_function(move || thread::sleep(2 * limit));
    let spin = Value::from_function(move || {
        let started = cpu_time::ThreadTime::now();
        while started.elapsed() < limit / 2 {}
    });
    let source = "{% set y = suspend() %}{% for i in range(3) %}{% set y = spin() %}{% endfor %}";
    assert_eq!(render(source, context!(suspend, spin), limit).unwrap_err().kind(), ErrorKind::OutOfFuel);
}

#[test]
fn the_checks_leave_control_flow_as_it_was() {
    let source = "{% macro list(items, mark='-') %}{% for item in items if item != 3 recursive %}\
        {% if item is iterable %}({{ loop(item) }}){% elif item > 4 %}{% break %}{% else %}{{ mark ~ item }}{% endif %}\
        {% else %}none{% endfor %}{{ caller() if caller }}{% endmacro %}\
        {% call list(*[[1, [2, 3, []], 4, 5, 1][:]], **{'mark': '+'}) %}{{ (0 or 1 + 1) and 1 < 9 // 2 * 0.5 ** 2 * 2 < 3 }}{% endcall %}\
        {% for key, group in [{'k': 1}] | groupby('k') %} {{ key }}{% endfor %}{{ ([{'k': 7}] | groupby('k') | first).grouper }}";
    let plain = Environment::new().render_str(source, context!()).unwrap();
    assert!(plain.starts_with("+1(+2") && plain.ends_with("+4True 17"), "{plain}");
    assert_eq!(rendered(source), plain);
}

#[test]
fn renderings_of_one_compiled_template_share_no_state_or_limit() {
    let source = "{% set n = namespace(x=[0]) %}{% set n.x = n.x + [item] %}{{ n.x }}\
        {% for i in range(times) %}{{ text }}{% endfor %}";
    let template = CompiledTemplate::new(source).unwrap();
    let text = "a".repeat(1 << 20);
    let render = |item: i32, times: i32, limit| template.render(context!(item, times, text => text.as_str()), limit);
    assert_eq!(render(1, 0, NEVER).unwrap(), "[0, 1]");
    assert!(render(2, 999, NEVER).is_err_and(|cause| cause.to_string().contains("64 MiB")));
    assert_eq!(render(3, 0, Duration::ZERO).unwrap_err().kind(), ErrorKind::OutOfFuel);
    assert_eq!(render(4, 0, NEVER).unwrap(), "[0, 4]");
}
