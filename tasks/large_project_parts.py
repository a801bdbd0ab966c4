"""The words and templates that `large_project` puts together. $x is a module's noun, and $xs a function's records."""


def _parts(text: str) -> list[str]:
    return text[1:-1].split("\n~\n")


_NOUNS = """invoice parcel ticket booking payout coupon upload refund message review reminder contract voucher shipment
    transfer deposit receipt quote claim license renewal survey webhook backup lease permit order account device route
    vendor payment charge dispute member project pallet sensor seat trip loan grant asset badge meter tariff"""
_ROLES = "service rules jobs sync reports cleanup intake export checks views tasks queries"
_AREAS = "billing logistics support catalog identity risk payroll storage pricing partners compliance fleet"
NOUNS, ROLES, AREAS = _NOUNS.split(), _ROLES.split(), _AREAS.split()

WORDS = {
    kind: words.split()
    for kind, words in {
        "amount": """«|net_|gross_|base_|max_|open_»«amount|total|weight|balance|price|cost|volume|credit»
            «retry|item|page|error|view|line»_count «age|delay|grace|notice»_«days|hours|minutes» priority score
            «risk|fraud|quality|match»_score «size|payload|quota»_«bytes|kb» distance_km attempts discount margin""",
        "key": """«tenant|owner|customer|batch|region|warehouse|carrier|agent|parent|plan|team|site»_«id|id|code|ref»
            currency country channel category locale source tier kind""",
        "text": """«display|legal|short|file|contact»_name title subject note «billing|reply|contact»_email slug
            description postcode phone label reference comment city""",
        "date": """«created|updated|closed|approved|shipped|paid|seen|synced|signed|opened|received|checked»_at
            «due|expires|starts|ends|renews»_at""",
        "flag": """is_«test|locked|internal|archived|trial|manual|urgent|deleted|exempt|shared»
            «needs|has|awaits»_«review|consent|backup|signature|hold|override»""",
        "state": """pending active failed draft settled overdue cancelled queued stale approved rejected expired
            suspended held partial verified unmatched returned blocked scheduled disputed orphaned""",
        "other": _NOUNS,
        "system": "ledger warehouse crm gateway archive scheduler mailer registry bank portal indexer broker",
        "who": "finance operations support legal sales security auditors partners accounting",
        "error": "«Invalid|Stale|Missing|Duplicate|Locked|Unknown»«Record|State|Input|Reference|Batch»Error",
        "verb": "collect prepare build compute load resolve gather derive select fetch plan extract",
        "act": "publish archive release reconcile forward settle escalate submit replay migrate close approve",
    }.items()
} | {
    "remark": [
        "«The|Our|The old|The new» $system «rejects|drops|reorders|caches|truncates» $state9 ${other9}s",
        "$Who «asked for this|rely on this|check this|signed this off» «every month|at year end|since the audit»",
        "«Keep|Leave» this «in step with|ahead of|apart from» the ${other9} «import|export|report|job» in the $system",
        "«TODO|NOTE|FIXME»: «revisit|simplify|remove|measure» «once|when|after» $key9 is «indexed|required|backfilled»",
        "«Older|Imported|Migrated|Some» rows «lack|repeat|misreport» $text9, «so order matters|which is harmless»",
        "«Slow|Costly|Noisy|Risky» «above|beyond|past» $n9 ${other9}s, but «rare|simple|good enough» «for now|so far»",
        "«See|Compare|Mirrors|Replaces» ${verb9}_${other9}s, which «sorts|groups|filters» by $date9",
    ]
}

# The first line of each of these is its sentence in the docstring.
FILTERS = _parts("""
«Only|Just» those whose $amount is $bound $n «count|are kept|are considered».
$xs = [$x for $x in $xs if $x.$amount $operator $n]
~
«A|Each» $x «qualifies|is eligible|is included» «if|when|only if» it is $state and its $amount is $bound $n.
«=eligible|kept|matching|chosen|wanted» = []
for $x in $xs:
    if $x.«status|state|phase» == "$state" and $x.$amount $operator $n:
        $it.append($x)
$xs = $it
~
«Those|Any» with a $amount of $bound $n are «left out|skipped|ignored», and logged.
for $x in list($xs):
    if $x.$amount $operator $n:
        log.«debug|info|warning»("«skipping|ignoring|dropping» $x %s «of|for|in» %s", $x.id, $x.$key)
        $xs.remove($x)
~
«Sets|Turns on» $flag «wherever|where|if» $amount is $bound $n.
for $x in $xs:
    if «not $x.$flag|$x.$date is not None|$x.$key» and $x.$amount $operator $n:
        $x.$flag = True
        $x.$date2 = «now|clock.now()|clock.utcnow()»
~
«Fails|Raises|Refuses to go on» if any has a $amount of $bound $n.
if any($x.$amount $operator $n for $x in $xs):
    raise $error("$amount «is out of range|breaks the $who limit|is not allowed» for «this|a $state» $x")
""")

CHECKS = _parts("""
«Needs|Requires|Takes» the $act permission.
if not user.«can|has_permission|may»("${area}.${act}_$x"):
    raise $error(f"{user.$text} «may not|cannot|is not allowed to» $act ${x}s")
~
«Takes|Accepts|Handles» «at most|up to» MAX_${STATE}_ROWS «at once|in one call|at a time».
if len($xs) > MAX_${STATE}_ROWS:
    raise «ValueError|$error»(f"«too many|cannot $act so many» ${x}s: {len($xs)}")
~
«All|They all» «must|have to» «share|have the same» $key.
if len({$x.$key for $x in $xs}) > 1:
    raise $error("«mixed|more than one|conflicting» $key «in one batch|among the ${x}s»")
~
«Nothing|No work» is done while the $system is «paused|read-only|being migrated».
if cache.get("$system:«paused|frozen|maintenance|lock»"):
    log.«info|warning»("the $system is «unavailable|busy|offline», «try later|giving up|postponing»")
    return None
""")

STEPS = _parts("""
«Duplicates|Repeats|Copies» «of|by» $key are «dropped|merged», «keeping|in favour of» the last by $date.
«=latest|newest|unique|by_$key» = {}
for $x in sorted($xs, key=lambda «$x: $x|row: row|r: r|item: item».$date):
    $it[$x.$key] = $x
$xs = list($it.values())
~
«They are|The list is» «ordered|sorted|ranked» by $amount, then «by |»$text.
$xs = sorted($xs, key=lambda $x: («-|»$x.$amount, $x.$text«.lower()| or ""|.casefold()|»))
~
«Anything|Whatever is» older than $n «days|days by $date» is «ignored|out of scope|left alone».
«=cutoff|oldest|since|horizon» = now - timedelta(days=$n)
$xs = [$x for $x in $xs if $x.$date and $x.$date > $it]
~
«Tidies|Normalises|Cleans up» $text «first|on the way|in place».
for $x in $xs:
    $x.$text = «re.sub(r"\\s+", " ", $x.$text)|($x.$text or "")|$x.$text.replace("_", "-")».strip()«|[:$n]|.lower()»
~
«Each|Every» one «gets|is joined to|is given» its $other from the «database|$system tables».
${other}s = session.«query|select»($Other).filter($Other.$key.in_({$x.$key for $x in $xs}))
«=lookup|index|known|${other}_by_$key» = {$other.$key: $other for $other in ${other}s}
for $x in $xs:
    $x.$other = $it«.get($x.$key)|[$x.$key]»
~
The $system is «asked|polled|consulted» for the current $amount, «with retries|up to MAX_${SYSTEM}_TRIES times».
for attempt in range(MAX_${SYSTEM}_TRIES):
    try:
        «=reply|response|found|remote» = client.«get|post|fetch»("/«v1|v2|api»/$system/${x}s", timeout=$n)
        break
    except «TimeoutError|ConnectionError|(TimeoutError, $error)»:
        time.sleep(«2**attempt|0.$n2 * attempt|min(attempt, $n2)»)
else:
    raise $error2("the $system «did not answer|is unreachable|timed out»")
for $x in $xs:
    $x.$amount = $it.get($x.«id|$key», $x.$amount)
~
«A missing|An empty|An unset» $amount «counts as|defaults to|becomes» DEFAULT_$AMOUNT.
for $x in $xs:
    if $x.$amount is None:
        $x.$amount = DEFAULT_$AMOUNT
~
«Those|The ones» «already|recently» «seen|handled|sent» «are passed over|do not come again» for $n minutes.
$xs = [$x for $x in $xs if cache.add(f"$area:$act:{$x.«id|$key|$text»}", «True|1|now», ttl=$n * 60)]
~
«Applies|Adds|Works in» the $n% «surcharge|uplift|allowance|fee» «agreed with|set by|required by» $who.
«=rate|factor|share» = Decimal("$n") / 100
for $x in $xs:
    $x.$amount «+= round($x.$amount * $it, 2)|= $x.$amount * (1 + $it)|+= int($it * $x.$amount2)»
~
«No|No single» $key «gets|takes|contributes» more than $n.
«=taken|used|seen|per_$key» = collections.Counter()
capped = []
for $x in $xs:
    $it[$x.$key] += 1
    if $it[$x.$key] <= $n:
        capped.append($x)
$xs = capped
~
«Warns|Tells $who|Raises an alert» «about|of» those without «a|any» $text.
if «=missing|blank|incomplete|broken» := [$x.id for $x in $xs if not $x.$text]:
    «log.warning|log.error|queue.alert»("%d ${x}s «have no|lack a|came without» $text: %s", len($it), $it[:$n])
~
«Those marked|Any with» $flag «move|go|are moved» from $state to $state2.
for $x in $xs:
    if $x.$flag and $x.status «== "$state"|in ("$state", "$state3")»:
        $x.status, $x.$date = "$state2", now
        session.add(${X}«Event|History|Change»($x.id, "$state2", «user.id|reason="$act"|source="$system"»))
~
«Outliers|Extremes|Spikes» «of|in» $amount are «clamped|capped|cut» to $n times the median.
«=typical|middle|usual» = median(«$x.$amount|abs($x.$amount)|$x.$amount or 0» for $x in $xs)
for $x in $xs:
    $x.$amount = min($x.$amount, $n * $it)
~
«Settings|Overrides|Options» in $text, «as JSON|if it parses», «win|take precedence|are honoured».
for $x in $xs:
    try:
        $x.$key = json.loads($x.$text)["$key"]
    except «(ValueError, KeyError)|KeyError|ValueError» as «=error|exc|problem»:
        log.«debug|info»("«no usable|bad|unreadable» $key «on|for» %s: %s", $x.id, $it)
""")

ENDINGS = [
    (name, step)
    for name, _, step in (
        part.partition("\n")
        for part in _parts("""
«sum|total|tally»_${amount}_«by|per»_$key
«Add up|Sum|Total» $amount for each $key.
«=totals|sums|result|by_$key» = collections.defaultdict(«int|float»)
for $x in $xs:
    $it[$x.$key] += $x.$amount« or 0||»
return «dict($it)|dict(sorted($it.items()))»
~
${act}_${state}_${x}s
$Act the $state ${x}s, «and return how many there were|and count them».
«=done|count|handled|sent» = 0
for $x in $xs:
    if not dry_run:
        queue.«put|send|enqueue»("$area.$act", «$x.id|id=$x.id, $key=$x.$key|{"$text": $x.$text}»)
    $it += 1
log.info("$act: %d ${x}s «done|queued|handed to the $system»", $it)
return $it
~
${verb}_${other}_«rows|report|table|digest»
$Verb «the rows|one line for each $x» «that $who read|for the $other report|for the $system».
return [
    {
        "$key": $x.$key,
        "$text": $x.$text«| or "n/a"|.title()»,
        "$amount": «round($x.$amount, 2)|str($x.$amount)|$x.$amount»,
        "$date": $x.$date.«isoformat()|date()|strftime("%Y-%m-%d")»,
    }
    for $x in $xs
]
~
«find|pick|choose»_«top|next|best»_${x}_for_$other
«Find|Return|Pick» the $x with the «highest|greatest|largest» $amount, «if there is one|or None».
return max($xs, key=lambda $x: «$x.$amount|($x.$amount, $x.$date)», default=None)
~
«save|store|persist|flush»_${x}s_to_$system
«Write|Save|Copy» ${x}s to the $system, $n «at a time|in each transaction».
for «=start|offset|first» in range(0, len($xs), $n):
    with session.«begin|transaction|begin_nested»():
        session.«bulk_save|merge_all|add_all»($xs[$it : $it + $n])
return «len($xs)|[$x.id for $x in $xs]|$xs»
~
«split|partition|divide»_${x}s_«by|on»_$flag
«Separate|Split|Tell» the ${x}s «that have|with» $flag from the «rest|others».
«=marked|flagged|yes|special» = [$x for $x in $xs if $x.$flag]
return $it, [$x for $x in $xs if «not $x.$flag|$x not in $it»]
~
«mean|average»_${state}_$amount
«Give|Work out|Estimate» the mean $amount«, weighted by $amount2|, by $amount2».
«=weight|whole|base» = sum($x.$amount2 for $x in $xs)
if not $it:
    return «None|0.0|Decimal(0)»
return sum($x.$amount * $x.$amount2 for $x in $xs) / $it
~
«notify|email|remind»_${who}_«of|about»_${x}s
«Send|Mail» $who «a summary|one message|a digest» of the $state ${x}s.
«=lines|body|parts» = [f"«- |* |»{$x.$text}«:| -|,» {$x.$amount} ({$x.$date:«%d %b|%Y-%m-%d|%H:%M»})" for $x in $xs]
return client.«send|notify|post_message»("$who", f"{len($it)} $state ${x}s «today|to $act»", "\\n".join($it))
""")
    )
]

# The path, the opening, and the kinds of entry.
OTHER_FILES = [
    (
        "tests/$area/test_${x}_$role.py",
        "import pytest\n\nfrom app.$area import ${x}_$role as $role\nfrom tests.factories import make_$x\n",
        _parts("""
\n\ndef test_${state}_${x}s_«are_skipped|are_left_out|do_not_count»_«by|in»_$act(«session|client|cache»):
    «=rows|given|${x}s» = [make_$x(status="$state", $amount=$n), make_$x($flag=«True|False», $key="$system-$n2")]
    assert $role.${act}_${state2}_${x}s($it) == «1|$it[1:]|[]»\n
~
\n\n@pytest.mark.parametrize("$amount", [«0|-1|None», $n, $n2])
def test_«bad|odd|extreme»_${amount}_«is_refused|raises|fails»($amount):
    with pytest.raises(«ValueError|KeyError», match="«$amount|$key|out of range»"):
        $role.${verb}_${other}_rows([make_$x($amount=$amount, $text="$who")])\n
~
\n\ndef test_${date}_is_«set|kept|cleared»_«after|on»_$act(«=clock|frozen_time»):
    # $remark.
    $x = make_$x($date=$it.«now()|days_ago($n)», $text="$Other $n2")
    $role.${act}_${state}_${x}s([$x]«|, dry_run=True»)
    assert $x.$date «is None|== $it.now()|< $it.now()»\n
"""),
    ),
    (
        "migrations/${area}_${x}_$role.sql",
        "-- $remark.\n",
        _parts("""
\nALTER TABLE ${x}s ADD COLUMN $amount «integer|bigint|numeric(12, 2)»«| NOT NULL DEFAULT $n| CHECK ($amount >= 0)»;\n
~
\nCREATE «|UNIQUE »INDEX ${x}s_${key}_idx ON ${x}s ($key, $date«| DESC»)«| WHERE NOT $flag| WHERE status = '$state'»;\n
~
\n-- $remark.
UPDATE ${x}s SET $text = $other.$text2«|, $date = now()»
FROM ${other}s AS $other
WHERE $other.$key = ${x}s.$key AND «$other.$flag|${x}s.$amount > $n|$other.status <> '$state'»;\n
"""),
    ),
    (
        "docs/$area/$x-$role.md",
        "# $X $role\n",
        _parts("""
\n## «When|If» «a|the» $x «stays|is stuck as|turns» $state\n
«Look at|Check|Compare» `$date` in the $system «first|before anything else». $remark. «After|Within» $n minutes,
«tell|page|write to» $who, «quoting|with» its `$key`.\n
~
\n«To|If you need to» $act ${other}s «by hand|again|early», «run|use»:\n
    manage $area $act --$state --«limit|days|batch» $n«| --dry-run| --verbose»\n
~
\n- `$amount` «may not exceed|is reset at|is rounded to|starts at» $n «unless|while|until» `$flag` is set. $remark.\n
"""),
    ),
]
