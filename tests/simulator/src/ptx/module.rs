//! The structure of a module: directives, variables, and the statements of each kernel.

use super::assembler::Assembler;
use super::syntax::{Tokens, Variable};
use super::{Kernel, Parsed, Space};
use crate::finding::{Result, found};

pub(crate) struct Module {
    /// The PTX ISA version, as major and minor.
    pub version: (u64, u64),
    pub kernels: Vec<Kernel>,
}

/// Decodes `text`. `place` puts a global variable's initial value into device memory, and gives its address.
pub(crate) fn parse(text: &str, place: impl FnMut(&[u8]) -> u64) -> Result<Module> {
    let mut parser = Parser { tokens: Tokens::new(text), globals: Vec::new(), shared: Vec::new() };
    parser.module(place).map_err(|problem| {
        let line = parser.tokens.line();
        let source = text.lines().nth(line as usize - 1).unwrap_or_default().trim();
        found!(InvalidPtx, "line {line}: {problem}: {source}")
    })
}

struct Parser<'a> {
    tokens: Tokens<'a>,
    globals: Vec<(&'a str, u64)>,
    shared: Vec<Variable<'a>>,
}

impl Parser<'_> {
    fn module(&mut self, mut place: impl FnMut(&[u8]) -> u64) -> Parsed<Module> {
        let version = self.header()?;
        let mut kernels = Vec::new();
        while self.tokens.peek().is_some() {
            match self.tokens.take()? {
                ".visible" | ".weak" | ".extern" | ";" => {}
                ".file" => self.tokens.skip_line(),
                ".section" => while self.tokens.take()? != "}" {},
                ".global" | ".const" => {
                    let variable = self.tokens.variable()?;
                    self.globals.push((variable.name, place(&variable.bytes)));
                }
                ".shared" => self.shared.push(self.tokens.variable()?),
                ".entry" => kernels.push(self.kernel()?),
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        Ok(Module { version, kernels })
    }

    fn header(&mut self) -> Parsed<(u64, u64)> {
        self.tokens.expect(".version")?;
        let version = self.tokens.take()?.split_once('.');
        let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        self.tokens.expect(".target")?;
        let target = self.tokens.take()?.strip_prefix("sm_").and_then(|number| number.parse::<u32>().ok());
        if target.is_none_or(|target| target > 80) {
            return Err("the simulated GPU is sm_80".into());
        }
        self.tokens.expect(".address_size")?;
        self.tokens.expect("64")?;
        version.ok_or_else(|| "malformed .version".into())
    }

    fn kernel(&mut self) -> Parsed<Kernel> {
        let tokens = &mut self.tokens;
        let mut code = Assembler::new(tokens.take()?);
        for &(name, address) in &self.globals {
            code.define(name, address);
        }
        for variable in &self.shared {
            code.declare(Space::Shared, variable);
        }
        tokens.expect("(")?;
        for parameter in
            tokens.list(")", |tokens| tokens.expect(".param").and_then(|()| tokens.variable()))?
        {
            code.declare(Space::Param, &parameter);
        }
        while !tokens.accept("{") {
            let directive = tokens.take()?;
            let mut product = tokens.number()?;
            while tokens.accept(",") {
                product *= tokens.number()?;
            }
            match directive {
                ".maxntid" => code.kernel.max_threads = Some(product),
                ".minnctapersm" | ".maxnreg" => {}
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        code.open_scope();
        while code.in_body() {
            statement(tokens, &mut code)?;
        }
        code.finish()
    }
}

fn statement(tokens: &mut Tokens<'_>, code: &mut Assembler) -> Parsed {
    let first = tokens.take()?;
    code.line = tokens.line();
    match first {
        ";" => {}
        "{" => code.open_scope(),
        "}" => code.close_scope(),
        ".loc" | ".pragma" => tokens.skip_line(),
        ".shared" => code.declare(Space::Shared, &tokens.variable()?),
        ".local" => code.declare(Space::Local, &tokens.variable()?),
        ".reg" => {
            tokens.type_name()?;
            tokens.list(";", |tokens| {
                let name = tokens.take()?;
                if !tokens.accept("<") {
                    code.declare_register(name.into());
                    return Ok(());
                }
                (0..tokens.number()?).for_each(|index| code.declare_register(format!("{name}{index}")));
                tokens.expect(">")
            })?;
        }
        "@" => {
            let (when, guard, opcode) = (!tokens.accept("!"), tokens.take()?, tokens.take()?);
            code.guarded(guard, when, opcode, &tokens.list(";", Tokens::operand)?)?;
        }
        label if tokens.accept(":") => code.label(label)?,
        opcode => code.instruction(opcode, &tokens.list(";", Tokens::operand)?)?,
    }
    Ok(())
}
