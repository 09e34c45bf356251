//! The outline of a module: its directives, its variables, and where each function is. A program uses few of
//! candle's hundreds of kernels, so a kernel is decoded only when it is asked for.

use std::collections::HashMap;

use super::decode::Assembler;
use super::syntax::{Position, Tokens, Variable};
use super::{Kernel, Parsed};
use crate::finding::{Fault, Result, found};

#[derive(Default)]
pub(crate) struct Module {
    /// The PTX ISA version, as major and minor.
    pub version: (u64, u64),
    pub(super) text: String,
    /// The addresses of `.global` and `.const` variables.
    pub(super) globals: Vec<(String, u64)>,
    pub(super) shared: Vec<Variable>,
    /// What follows the name of each `.entry`.
    kernels: HashMap<String, Position>,
    /// What follows the directive of each `.func` that has a body.
    pub(super) functions: HashMap<String, Position>,
}

fn invalid(text: &str, line: u32, problem: &str) -> Fault {
    let source = text.lines().nth(line as usize - 1).unwrap_or_default().trim();
    found!(InvalidPtx, "line {line}: {problem}: {source}")
}

impl Module {
    /// `place` puts a global variable's initial value into device memory, and gives its address.
    pub fn parse(text: &str, place: impl FnMut(&[u8]) -> u64) -> Result<Self> {
        let mut module = Self { text: text.into(), ..Self::default() };
        let mut tokens = Tokens::new(text, Position::START);
        module.outline(&mut tokens, place).map_err(|problem| invalid(text, tokens.line(), &problem))?;
        Ok(module)
    }

    /// Decodes the kernel of that name, if there is one.
    pub fn kernel(&self, name: &str) -> Result<Option<Kernel>> {
        let Some(&start) = self.kernels.get(name) else { return Ok(None) };
        let mut code = Assembler::new(self, name);
        let kernel = code.entry(&mut Tokens::new(&self.text, start));
        kernel.map(Some).map_err(|problem| invalid(&self.text, code.line, &problem))
    }

    fn outline(&mut self, tokens: &mut Tokens<'_>, mut place: impl FnMut(&[u8]) -> u64) -> Parsed {
        self.version = header(tokens)?;
        while tokens.peek().is_some() {
            match tokens.take()? {
                ".visible" | ".weak" | ".extern" | ";" => {}
                ".file" => tokens.skip_line(),
                ".section" => tokens.skip_definition()?,
                ".global" | ".const" => {
                    let variable = tokens.variable()?;
                    self.globals.push((variable.name, place(&variable.bytes)));
                }
                ".shared" => self.shared.push(tokens.variable()?),
                ".entry" => {
                    self.kernels.insert(tokens.take()?.into(), tokens.position());
                    tokens.skip_definition()?;
                }
                ".func" => {
                    let start = tokens.position();
                    if tokens.accept("(") {
                        while tokens.take()? != ")" {}
                    }
                    let name = tokens.take()?;
                    while !matches!(tokens.peek(), Some("{" | ";")) {
                        tokens.take()?;
                    }
                    if tokens.peek() == Some("{") {
                        self.functions.insert(name.into(), start);
                    }
                    tokens.skip_definition()?;
                }
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        Ok(())
    }
}

fn header(tokens: &mut Tokens<'_>) -> Parsed<(u64, u64)> {
    tokens.expect(".version")?;
    let version = tokens.take()?.split_once('.');
    let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    tokens.expect(".target")?;
    let target = tokens.take()?.strip_prefix("sm_").and_then(|number| number.parse::<u32>().ok());
    if target.is_none_or(|target| target > 80) {
        return Err("the simulated GPU is sm_80".into());
    }
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    version.ok_or_else(|| "malformed .version".into())
}
