"""Finds LaTeX commands whose backslash YAML or JSON would read as an escape, inside double quotes."""

import re

# \n, \t and \r are often intended, so they match only as the start of one of these complete command names.
COMMANDS = (
    "nabla|natural|nearrow|neg|neq|newcommand|newline|newpage|nexists|ngeq|nleq|nmid|noindent|nolimits|nonumber|notin"
    "|nparallel|nsubseteq|nwarrow|rangle|rbrace|rbrack|rceil|ref|renewcommand|rfloor|rho|right|rightarrow"
    "|rightleftharpoons|rm|rvert|rVert|tag|tan|tanh|tau|tbinom|text|textbf|textcolor|textit|textnormal|textrm|textsc"
    "|textsf|textstyle|texttt|tfrac|therefore|theta|tilde|times|tiny|to|top|triangle|triangleq"
)
SLIP = re.compile(
    # A backslash that is not itself escaped. It comes first, so that text without backslashes is skipped quickly.
    r"\\(?<!\\\\)(?:b[a-zA-Z]*|[aefvLNP][a-z]+"
    rf"|(?:{COMMANDS})(?![a-zA-Z])"
    # \ne, \ni, \nu and \not can also be a newline before a word, as in "\ne.g.", so maths must follow them.
    r"|n(?:e|i|u|ot)(?= ?[$^_{\d]|\\[a-z]{2}))"
)
