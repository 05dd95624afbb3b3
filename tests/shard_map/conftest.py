from support.compiling import unoptimised as unoptimised
