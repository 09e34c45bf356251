//! Conversations through chat templates.

use serde_json::{Value, json};

use crate::support::*;

fn call(arguments: Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}]})
}

#[test]
fn conversations_get_transformers_tokens_and_mask_with_or_without_generation_tags() {
    let reference = recorded_json("answers.json");
    for name in ["smollm2", "qwen3", "llama3", "mistral"] {
        let in_file = Model::new("the file wins over this");
        let source = recorded(&format!("{name}.jinja")).replace('\n', "\r\n");
        in_file.file("chat_template.jinja", format!("\u{feff}{source}"));
        let want = samples(&in_file.open(&reference["answers"][name]).unwrap());
        let listed =
            json!([{"name": "rag", "template": ""}, {"name": "default", "template": unmarked(name)}]);
        // SmolLM2's template has no place for a tool call.
        let count = if name == "smollm2" { 2 } else { 3 };
        for model in [in_file, Model::new(unmarked(name)), Model::new(listed)] {
            let data = model.open(&reference["conversations"].as_array().unwrap()[..count].into()).unwrap();
            assert!(samples(&data) == want[..count], "{name}: {:#?}", model.shown(&data));
        }
    }
}

#[test]
fn expressions_have_pythons_values() {
    let mut reference = recorded_json("expressions.json");
    for (format, want) in [
        ("%d %b %Y", "26 Jul 2024"),
        ("%F %T %j %-m %A%z %f %%f", "2024-07-26 00:00:00 208 7 Friday 000000 %f"),
    ] {
        reference["values"][format!("strftime_now('{format}')")] = want.into();
    }
    let values = reference["values"].as_object().unwrap();
    let branches = values
        .keys()
        .enumerate()
        .map(|(at, code)| format!("{{% if at == {at} %}}{{{{ {code} }}}}{{% endif %}}"));
    let model = Model::new(format!("{{% generation %}}{}{{% endgeneration %}}", String::from_iter(branches)));
    let sample = |at: usize| {
        let mut variables = reference["variables"].clone();
        variables["at"] = at.into();
        json!({"messages": [turn("assistant", "")], "chat_template_kwargs": variables})
    };
    let data = model.open(&(0..values.len()).map(sample).collect()).unwrap();
    let mut tokenizer = ::tokenizers::Tokenizer::from_bytes(recorded("tokenizer.json")).unwrap();
    tokenizer.with_decoder(Some(::tokenizers::decoders::byte_level::ByteLevel::default()));
    let got = samples(&data).into_iter().map(|sample| tokenizer.decode(sample.ids(), false).unwrap());
    let wrong: Vec<_> = values.iter().zip(got).filter(|((_, want), got)| *want != got).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_sample_with_tools_gets_the_template_for_them() {
    let named = |name: &str| format!("{name} {PLAIN}");
    let inline =
        Model::new(json!(["default", "tool_use"].map(|name| json!({"name": name, "template": named(name)}))));
    let files = Model::new("hidden by the files");
    files.file("additional_chat_templates/tool_use.jinja", named("tool_use"));
    let plain = json!({"messages": [turn("assistant", "x")]});
    files.refuses(&plain, "(tool_use) but no default");
    files.file("chat_template.jinja", named("default"));
    for model in [inline, files] {
        model.trains(&plain, "default a:«x</s>»");
        model.trains(&json!({"messages": plain["messages"], "tools": "[{}]"}), "tool_use a:«x</s>»");
    }
}

#[test]
fn documents_and_keyword_arguments_reach_the_template() {
    let model = Model::new(format!("{{{{ documents[0].text }}}}{{{{ think }}}}{{{{ bos_token }}}}{PLAIN}"));
    let mut sample = json!({"messages": [turn("assistant", "x")], "documents": [{"text": "d"}]});
    model.trains(&sample, "d<s>a:«x</s>»");
    for given in [
        json!({"think": false, "bos_token": "!", "gap": null}),
        json!(r#"{"think": false, "bos_token": "!"}"#),
    ] {
        sample["chat_template_kwargs"] = given;
        model.trains(&sample, "dFalse!a:«x</s>»");
    }
    sample["chat_template_kwargs"] = json!({"add_generation_prompt": true});
    model.refuses(&sample, "sets `add_generation_prompt`");
}

#[test]
fn every_spelling_of_a_tool_call_trains_alike() {
    let model = Model::new(PLAIN);
    let (bare, want) = (r#"{"name": "f", "arguments": {"a":1}}"#, r#"u:q</s>a:«f{"a": 1}</s>»t:r</s>"#);
    for (call, result) in [
        (call(json!({"a": 1})), "tool"),
        (call(json!(r#"{"a":1}"#)), "tool"),
        (json!({"role": "assistant", "function_call": {"name": "f", "arguments": r#"{"a":1}"#}}), "tool"),
        (json!({"role": "assistant", "content": [{"type": "tool_call", "value": bare}]}), "tool"),
        (json!({"from": "function_call", "value": bare}), "observation"),
        (
            json!({"from": "function_call", "value": format!("<tool_call>\n{bare}\n</tool_call>")}),
            "observation",
        ),
        (turn("tool_call", &format!("[{bare}]")), "tool_response"),
    ] {
        model.trains(&json!({"messages": [turn("user", "q"), call, turn(result, "r")]}), want);
    }
    let split = [turn("assistant", "so "), turn("tool_call", bare), turn("tool_call", bare)];
    model.trains(&json!({"messages": split}), r#"a:«so f{"a": 1}f{"a": 1}</s>»"#);
    model.refuses(&json!({"messages": [turn("tool_call", "f(1)")]}), "must be JSON");

    let listing = Model::new(format!("{{{{ tools[0].function.name }}}} {PLAIN}"));
    listing.trains(
        &json!({"conversations": [{"from": "gpt", "value": "x"}], "tools": r#"[{"name": "f"}]"#}),
        "f a:«x</s>»",
    );
}

#[test]
fn arguments_stay_text_for_a_template_that_prints_them_as_they_come() {
    for printed in ["c.function.arguments", "'' + c.function.arguments"] {
        let model = Model::new(PLAIN.replace("c.function.arguments | tojson", printed));
        model.trains(&json!({"messages": [call(json!(r#"{"a":true}"#))]}), r#"a:«f{"a":true}</s>»"#);
    }
}

#[test]
fn what_a_template_leaves_out_is_counted_with_its_first_line() {
    let answer = || turn("assistant", "q");
    let thinking = [
        turn("assistant", "<think>q</think>q"),
        json!({"role": "assistant", "content": "q", "reasoning_content": "q"}),
        json!({"role": "assistant", "content": "q", "reasoning_content": ["q"]}),
        json!({"role": "assistant", "content": "q", "thinking": [{"type": "thinking", "thinking": "q"}]}),
        json!({"role": "assistant", "content": "q", "tool_plan": "q"}),
        json!({"role": "assistant", "content": [{"type": "reasoning", "value": "q"}, "q"]}),
    ];
    let content = |code: &str| PLAIN.replace("m.content", code);
    let mut cases = vec![
        (
            content("m.content if m.role != 'system'"),
            json!({"system": "q", "messages": [answer()]}),
            "role `system`",
        ),
        (
            content("m.content if m.role != 'tool'"),
            json!({"messages": [turn("tool", "q"), answer()]}),
            "role `tool`",
        ),
        (
            content("m.content[:40]"),
            json!({"messages": [turn("user", &"q".repeat(50)), answer()]}),
            "role `user`",
        ),
        (PLAIN.to_owned(), json!({"messages": [answer()], "tools": [{"name": "q"}]}), "list of `tools`"),
        (PLAIN.to_owned(), json!({"messages": [answer()], "documents": [{"text": "q"}]}), "`documents`"),
        (
            PLAIN.replace("| tojson", "| length"),
            json!({"messages": [call(json!({"a": 1}))]}),
            "call's arguments",
        ),
        (PLAIN.to_owned(), json!({"messages": [call(json!("a=1"))]}), "are not JSON"),
    ];
    let last_part = content("m.content.split('</think>')[-1]");
    cases.extend(thinking.map(|turn| (last_part.clone(), json!({"messages": [turn]}), "lose reasoning")));
    for (template, sample, words) in cases {
        let data = Model::new(template).open(&json!([{"messages": [answer()]}, sample, sample])).unwrap();
        let [warning] = data.warnings() else { panic!("{sample}: {:?}", data.warnings()) };
        assert!(
            warning.starts_with("2 of 3 ") && warning.contains(words) && warning.ends_with("line 2)"),
            "{warning}"
        );
    }
}

#[test]
fn function_calls_are_learned_or_refused() {
    let chat = json!({"messages": [{"role": "assistant", "content": null, "function_calls": "f()"}, turn("environment", "r")]});
    Model::new(PLAIN).refuses(&chat, "leaves out a tool call of message 1");
    let model = Model::new(PLAIN.replace("m.content", "m.content or m.function_calls"));
    model.trains(&chat, "a:«f()</s>»e:r</s>");
    assert_eq!(model.open(&chat).unwrap().warnings(), [""; 0]);
}

#[test]
fn a_tools_result_stays_data_only_for_a_template_that_writes_it() {
    for (code, result, want) in [
        ("m.content", json!({"r": 1}), "{'r': 1}"),
        (
            "m.content if m.content is string else m.content | tojson(separators=[',', ':'])",
            json!({"r": 1}),
            r#"{"r":1}"#,
        ),
        ("'' + m.content", json!({"r": 1}), r#"{"r": 1}"#),
        ("m.content if m.content is string", json!([{"r": 1}, 2]), r#"[{"r": 1}, 2]"#),
        ("m.content", json!([{"type": "text", "text": "r"}]), "r"),
        ("m.content", json!([]), "[]"),
        ("'%s' | format(m.content)", json!(4.5), "4.5"),
    ] {
        let chat = json!({"messages": [{"role": "tool", "content": result}, turn("assistant", "x")]});
        Model::new(PLAIN.replace("m.content", code)).trains(&chat, &format!("t:{want}</s>a:«x</s>»"));
    }
}

#[test]
fn a_template_that_reads_only_parts_gets_parts() {
    let question = json!({"role": "user", "content": [{"type": "text", "text": "q"}]});
    let chat = json!({"system": "s", "messages": [question, turn("assistant", "x")]});
    for code in [
        "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}",
        "{{ '' + (m.content if m.role == 'system' else m.content[0]['text']) }}",
    ] {
        let model = Model::new(PLAIN.replace("{{ m.content }}", code));
        model.trains(&chat, "s:s</s>u:q</s>a:«x</s>»");
        assert_eq!(model.open(&chat).unwrap().warnings(), [""; 0]);
    }
}

#[test]
fn escaping_trimming_and_moving_are_no_loss() {
    let messages = [
        turn("system", " <s>\"é\"\n"),
        turn("user", "<a>b</a>"),
        turn("assistant", "<think>\n\n</think> x "),
    ];
    for template in [
        PLAIN.replace("m.content", "m.content | trim | upper | tojson(true)"),
        unmarked("mistral"),
        unmarked("qwen3"),
    ] {
        assert_eq!(Model::new(template).open(&json!({"messages": messages})).unwrap().warnings(), [""; 0]);
    }
}

#[test]
fn an_answer_is_learned_through_the_token_that_ends_its_turn() {
    let chat = json!({"messages": [turn("assistant", "x"), turn("user", "q"), call(json!({}))]});
    let tagged = Model::new(PLAIN.replace("{{ eos_token }}", " [end]{{ eos_token }}\\"));
    tagged.trains(&chat, "a:«x [end]</s>»\\u:q [end]</s>\\a:«f{} [end]</s>»\\");
    let two_ends = Model::new(PLAIN.replace("eos_token", "'<|eom_id|>' if m.tool_calls else '<|eot_id|>'"));
    two_ends.trains(&chat, "a:«x<|eot_id|>»u:q<|eot_id|>a:«f{}<|eom_id|>»");
    assert_eq!(two_ends.open(&chat).unwrap().additions().end_tokens(), [6, 7]);
}

#[test]
fn a_call_is_found_where_its_result_depends_on_it() {
    let chat =
        json!({"messages": [turn("user", "q"), call(json!({})), turn("tool", "r"), turn("assistant", "x")]});
    for orphan in ["raise_exception('no call')", "''"] {
        let content = format!("{orphan} if m.role == 'tool' and not loop.previtem.tool_calls else m.content");
        Model::new(PLAIN.replace("m.content", &content)).trains(&chat, "u:q</s>a:«f{}</s>»t:r</s>a:«x</s>»");
    }
}

#[test]
fn a_conversation_that_cannot_be_used_is_named() {
    let (mistral, answer) = (|| Value::from(unmarked("mistral")), turn("assistant", "x"));
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, messages, words) in [
        (Value::Null, json!([answer]), "need a chat template"),
        ("{% if".into(), json!([answer]), "syntax"),
        ("nothing".into(), json!([answer]), "leaves out message 1"),
        (endless.into(), json!([answer]), "fuel"),
        (
            unmarked("smollm2").into(),
            json!([turn("user", "f"), call(json!({}))]),
            "leaves out a tool call of message 2",
        ),
        (mistral(), json!([answer]), "the user speaks first"),
        (mistral(), json!([turn("asistant", "x")]), "message 1: \"asistant\" is not a role"),
        (mistral(), json!([{"role": "user"}]), "no `content`"),
        (mistral(), json!(vec![&answer; 2049]), "more than 2048 messages"),
    ] {
        Model::new(template).refuses(&json!({"messages": messages}), words);
    }
}
