//! What tasks see.

use super::*;
use crate::job::target::Facts;

type Pairs<'a> = &'a [(&'a str, &'a str)];

fn with_scope<T>(meta: Pairs<'_>, env: Pairs<'_>, test: impl FnOnce(Scope<'_>) -> T) -> Result<T, Error> {
    let texts = |pairs: Pairs<'_>| pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect::<Texts>();
    let inputs = Inputs {
        node: &Facts(&[("node.datacenter", "north"), ("meta.odd", "${NOMAD_PORT_admin_ui}")]),
        inherited: &texts(&[("PATH", "/bin")]),
        given: &texts(&[("NOMAD_PORT_admin-ui", "8100")]),
        meta: &texts(meta),
        env: &texts(env),
    };
    Scope::resolve(inputs).map(test)
}

fn filled(meta: Pairs<'_>, env: Pairs<'_>, text: &str) -> Result<String, Error> {
    with_scope(meta, env, |mut scope| scope.fill(text).map(Filled::into_exposed))?
}

#[test]
fn values_resolve_in_dependency_order_whatever_their_names() {
    let meta = [("a", "${NOMAD_META_z}/a"), ("z", "${node.datacenter}/${Z}")];
    let env = [("A", "${NOMAD_META_A}!"), ("Z", "z")];
    assert_eq!(filled(&meta, &env, "${A}").unwrap(), "north/z/a!");
}

#[test]
fn a_variable_that_names_itself_extends_the_inherited_one() {
    let env = [("A", "${PATH}"), ("PATH", "/opt:${PATH}")];
    assert_eq!(filled(&[], &env, "${PATH} ${A}").unwrap(), "/opt:/bin /opt:/bin");
}

#[test]
fn a_cycle_is_named() {
    let cycle = filled(&[], &[("A", "${B}"), ("B", "x${C}"), ("C", "${B}")], "").unwrap_err();
    assert_eq!(cycle.to_string(), "values refer to each other in a cycle: B -> C -> B");
}

#[test]
fn what_belongs_to_a_shell_passes_untouched_and_is_listed() {
    let script = "echo ${MYENV} ${F%%.*} ${A-b} ${list[\"k\"]} $HOME $$ é${";
    let (text, unknown) =
        with_scope(&[], &[("A_b", "no")], |mut scope| (scope.fill(script), scope.unknown().clone())).unwrap();
    assert_eq!(text.unwrap().expose(), script);
    assert_eq!(Vec::from_iter(unknown), ["${", "${A-b}", "${F%%.*}", "${MYENV}", "${list[\"k\"]}"]);
}

#[test]
fn nothing_is_filled_in_or_unescaped_twice() {
    let env = [("A", "$${PATH}"), ("B", "${A}")];
    let text = filled(&[], &env, "$${PATH} ${B} $$${PATH} ${meta.odd}").unwrap();
    assert_eq!(text, "${PATH} ${PATH} $${PATH} ${NOMAD_PORT_admin_ui}");
}

#[test]
fn an_unset_name_fails_where_no_shell_can_read_it() {
    let unset = Err(Error::Unset("NOPE".into()));
    assert_eq!(filled(&[], &[("A", "${NOPE}")], ""), unset);
    assert_eq!(
        with_scope(&[], &[], |mut scope| scope.fill_strict("/srv/${NOPE}").map(Filled::into_exposed)).unwrap(),
        unset
    );
    assert_eq!(filled(&[], &[("A", "x${NOPE}")], "${A}").unwrap(), "x${NOPE}");
    assert_eq!(filled(&[], &[], "a ${attr.nope}"), Err(Error::UnsetFact("attr.nope".into())));
}

#[test]
fn both_spellings_of_a_dashed_name_resolve() {
    let text = "${NOMAD_PORT_admin-ui} ${NOMAD_PORT_admin_ui} ${NOMAD_META_a-b} ${x-y} ${x_y} ${env[\"x_y\"]}";
    assert_eq!(filled(&[("a-b", "m")], &[("x-y", "e")], text).unwrap(), "8100 8100 m e e e");
}

#[test]
fn values_that_double_each_other_are_stopped() {
    let mut env = vec![("V0".to_owned(), "x".to_owned())];
    env.extend((0..64).map(|n| (format!("V{}", n + 1), format!("${{V{n}}}${{V{n}}}"))));
    let env: Vec<_> = env.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
    assert_eq!(filled(&[], &env, ""), Err(Error::TooLarge));
}

#[test]
fn filled_in_text_prints_as_it_was_written() {
    let text = with_scope(&[], &[("WORD", "sesame")], |mut scope| scope.fill("open ${WORD}")).unwrap().unwrap();
    assert_eq!(format!("{text} {text:?}"), r#"open ${WORD} "open ${WORD}""#);
    assert_eq!(text.expose(), "open sesame");
}
