//! The standard layout.

use crate::{Sources, format};

fn laid_out(text: &str) -> Result<String, String> {
    format(&mut Sources::default(), "test.hcl", text).map_err(|diagnostics| diagnostics[0].message.clone())
}

#[test]
fn brackets_indent_and_values_and_comments_line_up() {
    let text = "job   \"a\"{ # one\nid=1 // two\n\tnamé  =  [1,2 ,-3]\n/* three\n four */\nm = f([{\na=1\n}])\n\n\none {a=1}\ne { }\n}  \n";
    let expected = r#"job "a" {  # one
  id   = 1 // two
  namé = [1, 2, -3]
  /* three
 four */
  m = f([{
    a = 1
  }])


  one { a = 1 }
  e {}
}
"#;
    assert_eq!(laid_out(text).unwrap(), expected);
}

#[test]
fn expressions_are_spaced_as_nomad_spaces_them() {
    for (written, expected) in [
        ("a-1 - -2*(3+4)-1", "a-1 - -2 * (3 + 4) - 1"),
        ("! a?-1:b<=c", "!a ? -1 : b <= c"),
        ("f( a , [for x in[1]:x if !x] ... )", "f(a, [for x in [1] : x if !x]...)"),
        ("{for k,v in m:k=>v...}", "{ for k, v in m : k => v... }"),
        ("a.b [ 0 ].*.c[ * ].d", "a.b[0].*.c[*].d"),
    ] {
        assert_eq!(laid_out(&format!("it={written}")).unwrap(), format!("it = {expected}"));
    }
}

#[test]
fn strings_heredocs_older_spellings_and_json_stay_as_they_are() {
    for text in [
        "a = \"${ HOME }  ${A:-\"#\"}\"\nb = <<-T\n\t x=1  \r\r\n      T\n",
        "env { \"A\" = 1, b.c = 2 }\n",
        "{\"a\":1}",
    ] {
        assert_eq!(laid_out(text).unwrap(), text);
    }
}

#[test]
fn line_endings_are_kept_and_a_byte_order_mark_is_not() {
    assert_eq!(laid_out("\u{feff}a{\r\nb=<<T\r\nx\r\nT\r\n}").unwrap(), "a {\r\n  b = <<T\r\nx\r\nT\r\n}");
}

#[test]
fn a_mistake_or_a_result_past_the_limit_is_refused() {
    assert!(laid_out("a {\n  b = = 1\n  c = 2\n}").unwrap_err().contains("expected a value"));
    let wide = format!("{} = 1\n{}", "a".repeat(100_000), "b = 1\n".repeat(10_000));
    assert!(laid_out(&wide).unwrap_err().contains("limit of 8 MiB"));
}
