CREATE TABLE public.crewai_memory_entries (
    scope bigint NOT NULL,
    number bigint NOT NULL,
    id uuid NOT NULL,
    source uuid,
    owner uuid,
    expires_at double precision,
    length integer NOT NULL,
    embedder text,
    details text NOT NULL,
    content text NOT NULL,
    vector real[]
)
WITH (toast_tuple_target='8160');
CREATE TABLE public.crewai_memory_format (
    version integer
);
CREATE TABLE public.crewai_memory_postings (
    scope bigint NOT NULL,
    entry bigint NOT NULL,
    count integer,
    length integer,
    term text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.crewai_memory_scopes (
    number bigint NOT NULL,
    digest uuid NOT NULL,
    name text NOT NULL,
    entries bigint DEFAULT 0,
    length bigint DEFAULT 0,
    added bigint DEFAULT 0
);
ALTER TABLE public.crewai_memory_scopes ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.crewai_memory_scopes_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO public.crewai_memory_entries VALUES
	(1, 1, '6b86b273-ff34-fce1-9d6b-804eff5a3f57', '31e06f7d-89fe-b99a-0e6c-0affe198748c', '49915e0d-7d4b-402e-3017-d010bc1c0e83', 9000000000, 5, 'a function', '{"id":"1","source":"chat","owner":"ann","metadata":{"task":"Greet"},"created_at":1790000000.5,"expires_at":9000000000.0}', 'Zoë''s hound is 3 years old.', '{1,0,0}'),
	(1, 2, '4e074085-62be-db8b-60ce-05c1decfe3ad', 'dba36bff-a5ca-b0f9-22d0-87a3aeb179f9', NULL, NULL, 16, NULL, '{"id":"3","source":"words","owner":null,"metadata":{},"created_at":1790000002.0,"expires_at":null}', 'Cities, shipping, liked, payments, quickly, children, crème, книгами, بالكتاب, किताबों, กาแฟ, コーヒー', NULL),
	(2, 1, '6b86b273-ff34-fce1-9d6b-804eff5a3f57', NULL, NULL, NULL, 11, NULL, '{"id":"1","source":null,"owner":null,"metadata":{},"created_at":1790000003.0,"expires_at":null}', '小明住在北京。', NULL);
INSERT INTO public.crewai_memory_format VALUES (1);
INSERT INTO public.crewai_memory_postings VALUES
	(1, 1, 1, 5, 'zo'),
	(1, 1, 1, 5, 'hound'),
	(1, 1, 1, 5, '3'),
	(1, 1, 1, 5, 'year'),
	(1, 1, 1, 5, 'old'),
	(1, 2, 1, 16, 'city'),
	(1, 2, 1, 16, 'ship'),
	(1, 2, 1, 16, 'like'),
	(1, 2, 1, 16, 'payment'),
	(1, 2, 1, 16, 'quick'),
	(1, 2, 1, 16, 'child'),
	(1, 2, 1, 16, 'creme'),
	(1, 2, 1, 16, 'книг'),
	(1, 2, 1, 16, 'كتاب'),
	(1, 2, 1, 16, 'किताब'),
	(1, 2, 1, 16, 'กา'),
	(1, 2, 1, 16, 'าแ'),
	(1, 2, 1, 16, 'แฟ'),
	(1, 2, 1, 16, 'コー'),
	(1, 2, 1, 16, 'ーヒ'),
	(1, 2, 1, 16, 'ヒー'),
	(2, 1, 1, 11, '小明'),
	(2, 1, 1, 11, '明住'),
	(2, 1, 1, 11, '住在'),
	(2, 1, 1, 11, '在北'),
	(2, 1, 1, 11, '北京'),
	(2, 1, 1, 11, '小'),
	(2, 1, 1, 11, '明'),
	(2, 1, 1, 11, '住'),
	(2, 1, 1, 11, '在'),
	(2, 1, 1, 11, '北'),
	(2, 1, 1, 11, '京');
INSERT INTO public.crewai_memory_scopes OVERRIDING SYSTEM VALUE VALUES
	(1, '49915e0d-7d4b-402e-3017-d010bc1c0e83', 'ann', 2, 21, 2),
	(2, '8e431aea-62af-0a98-6bb6-c4d760ee2474', 'team/東', 1, 11, 1);
SELECT pg_catalog.setval('public.crewai_memory_scopes_number_seq', 2, true);
ALTER TABLE ONLY public.crewai_memory_entries
    ADD CONSTRAINT crewai_memory_entries_pkey PRIMARY KEY (scope, number);
ALTER TABLE ONLY public.crewai_memory_entries
    ADD CONSTRAINT crewai_memory_entries_scope_id_key UNIQUE (scope, id);
ALTER TABLE ONLY public.crewai_memory_postings
    ADD CONSTRAINT crewai_memory_postings_pkey PRIMARY KEY (scope, term, entry) INCLUDE (count, length);
ALTER TABLE ONLY public.crewai_memory_scopes
    ADD CONSTRAINT crewai_memory_scopes_digest_key UNIQUE (digest);
ALTER TABLE ONLY public.crewai_memory_scopes
    ADD CONSTRAINT crewai_memory_scopes_pkey PRIMARY KEY (number);
CREATE INDEX crewai_memory_entries_owner_scope_idx ON public.crewai_memory_entries USING btree (owner, scope) WHERE (owner IS NOT NULL);
CREATE INDEX crewai_memory_entries_scope_expires_at_idx ON public.crewai_memory_entries USING btree (scope, expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX crewai_memory_entries_scope_number_idx ON public.crewai_memory_entries USING btree (scope, number) WHERE (vector IS NOT NULL);
CREATE INDEX crewai_memory_entries_source_scope_idx ON public.crewai_memory_entries USING btree (source, scope) WHERE (source IS NOT NULL);
CREATE INDEX crewai_memory_postings_entry_scope_idx ON public.crewai_memory_postings USING btree (entry, scope);
