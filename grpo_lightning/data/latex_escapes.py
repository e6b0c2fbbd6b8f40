"""Finds LaTeX commands that YAML's and JSON's double quotes turn into control characters."""

import re

# A line break, a tab or a return is often meant, so after these only a command's whole name counts.
COMMANDS = (
    "nabla|natural|nearrow|neg|neq|newcommand|newline|newpage|nexists|ngeq|nleq|nmid|noindent|nolimits|nonumber|notin"
    "|nparallel|nsubseteq|nwarrow|rangle|rbrace|rbrack|rceil|ref|renewcommand|rfloor|rho|right|rightarrow"
    "|rightleftharpoons|rm|rvert|rVert|tag|tan|tanh|tau|tbinom|text|textbf|textcolor|textit|textnormal|textrm|textsc"
    "|textsf|textstyle|texttt|tfrac|therefore|theta|tilde|times|tiny|to|top|triangle|triangleq"
)
SLIP = re.compile(
    # A backslash that is not itself escaped. It comes first, so that text without one is passed over quickly.
    r"\\(?<!\\\\)(?:b[a-zA-Z]*|[aefvLNP][a-z]+"
    rf"|(?:{COMMANDS})(?![a-zA-Z])"
    # These also start ordinary lines, as in "\ne.g.", so mathematics must follow.
    r"|n(?:e|i|u|ot)(?= ?[$^_{\d]|\\[a-z]{2}))"
)
